"""A page-fault handler as people write them for Firecracker: page_handler.py SOCKET MEMORY-FILE."""

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import select
import socket
import struct
import sys

_UFFDIO_COPY = 0xC028AA03
_EVENT_PAGEFAULT = 0x12
_EVENT_REMOVE = 0x15
_MESSAGE_BYTES = 32


def serve(socket_path: str, memory_path: str, batch_pages: int = 1) -> None:
    with open(memory_path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    source = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen()
        print("listening", flush=True)
        link = listener.accept()[0]
    text, (uffd,), _, _ = socket.recv_fds(link, 65536, 1)
    regions = json.loads(text)
    assert sum(region["size"] for region in regions) == len(memory)

    served = False
    waiting: list[int] = []
    removed: set[int] = set()
    zeros = ctypes.create_string_buffer(regions[0]["page_size"] * batch_pages)
    while link not in select.select([uffd, link], [], [], 0 if waiting else None)[0]:
        with contextlib.suppress(BlockingIOError):
            event, first, second = struct.unpack_from("<B7xQQ", os.read(uffd, _MESSAGE_BYTES))
            if event == _EVENT_PAGEFAULT:
                waiting.append(second)
            elif event == _EVENT_REMOVE:
                removed.update(range(first, second, regions[0]["page_size"]))
        if not waiting:
            continue
        [region] = (region for region in regions
                    if 0 <= waiting[0] - region["base_host_virt_addr"] < region["size"])
        length = region["page_size"] * batch_pages
        offset = (waiting[0] - region["base_host_virt_addr"]) // length * length
        address = region["base_host_virt_addr"] + offset
        data = ctypes.addressof(zeros) if address in removed else source + region["offset"] + offset
        try:
            with contextlib.suppress(FileExistsError):
                fcntl.ioctl(uffd, _UFFDIO_COPY, struct.pack("<QQQQq", address, data, length, 0, 0))
        except BlockingIOError:  # a removal must be read first
            continue
        waiting.pop(0)
        if not served:
            print("served", flush=True)
        served = True


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
