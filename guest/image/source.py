"""Reads an image from where a reference says: through skopeo, or from a plain folder."""

import errno
import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from errors import Failure, last_line, program, progress
from tree import Tree

ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
MAX_JSON_BYTES = 4 << 20


@dataclass
class Image:
    digest: str  # of its configuration, which holds those of its layers
    config: dict[str, Any] = field(default_factory=dict)
    layers: list[tuple[Path, str]] = field(default_factory=list)
    folder: Path | None = None

    def words(self, key: str) -> list[str]:
        """A list or a text of the configuration, as a list."""
        value = self.config.get(key) or []
        words = [value] if isinstance(value, str) else value
        if not isinstance(words, list) or not all(isinstance(word, str) and "\0" not in word
                                                  for word in words):
            raise Failure(f"its {key} is not text")
        return words

    def tree(self) -> Tree:
        tree = Tree()
        if self.folder:
            tree.add_folder(self.folder)
        for number, (path, digest) in enumerate(self.layers, 1):
            progress(f"Reading layer {number} of {len(self.layers)}")
            if "sha256:" + _sha256(path) != digest:
                raise Failure(f"layer {number} is not the one that its configuration names")
            tree.add_layer(path)
        return tree


def _sha256(path: Path) -> str:
    total = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise Failure(f"its description is larger than {MAX_JSON_BYTES >> 20} MiB")
    return json.loads(path.read_bytes())


def _copy(reference: str, work: Path) -> None:
    progress(f"Fetching {reference}")
    done = subprocess.run(
        [program("skopeo", "skopeo"), "--tmpdir", work, "copy", "--dest-decompress",
         "--remove-signatures", "--", reference, f"dir:{work}/blobs"],
        stdout=sys.stderr if sys.stderr.isatty() else subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        cause = re.sub(r'^.*? msg="(.*)"\s*$', r"\1", last_line(done.stderr)).replace('\\"', '"')
        if "no space left" in cause:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise Failure(f"{cause}; check its name and tag, and 'skopeo login'")


def _blob(work: Path, entry: Any) -> Path:
    if not (match := re.fullmatch("sha256:([0-9a-f]{64})", entry["digest"])):
        raise Failure("it has a digest that is not SHA-256")
    return work / "blobs" / match[1]


def fetch(reference: str, key: str, work: Path) -> Image:
    """`key` stands for the state of a folder's files. What is fetched stays in `work`."""
    if reference.startswith("/"):
        return Image(key, folder=Path(reference))
    _copy(reference, work)
    try:
        manifest = _read_json(work / "blobs/manifest.json")
        path = _blob(work, manifest["config"])
        config = _read_json(path)
        layers = list(zip([_blob(work, layer) for layer in manifest["layers"]],
                          config["rootfs"]["diff_ids"] or [], strict=True))
        system = f"{config['os']}/{config['architecture']}"
        image = Image(_sha256(path), dict(config.get("config") or {}), layers)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise Failure(f"it is not a container image ({error!r})") from error
    if system != f"linux/{ARCH}":
        raise Failure(f"it is for {system}; this host needs one for linux/{ARCH}")
    return image
