"""Does for `vmm` all that changes the image cache. Its arguments are not an interface."""

import errno
import json
import signal
import sys
import tarfile
from pathlib import Path

import cache
from errors import Failure, printable


def _list(folder: Path, form: str) -> None:
    images = sorted(cache.describe(folder), key=lambda image: str(image["image"]))
    if form == "json":
        print(json.dumps([image | {"image": printable(image["image"])} for image in images]))
        return
    print(f"{'DIGEST':12}  {'SIZE':>10}  TEMPLATES  IMAGE")
    for image in images:
        print(f"{image['digest'][:12]}  {image['bytes'] / 2**20:6.1f} MiB  {image['templates']:9}  "
              f"{printable(image['image'])}")


def main(report_fd: str, folder: str, verb: str, subject: str, *rest: str) -> int:
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    try:
        if verb == "prepare":
            cache.prepare(Path(folder), subject, rest[0], int(rest[1]), rest[2] == "pull")
        elif verb == "guest":
            cache.make_guest(Path(folder), Path(subject))
        elif verb == "rm":
            cache.remove(Path(folder), subject)
        else:
            _list(Path(folder), subject)
        return 0
    except (Failure, OSError, tarfile.TarError, ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"there is no room in {folder}; use 'vmm image rm', or set XDG_CACHE_HOME"
    with open(int(report_fd), "w", encoding="utf-8") as report:
        report.write(printable(cause)[:2000])
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
