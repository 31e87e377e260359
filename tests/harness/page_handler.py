"""A page-fault handler as people write them for Firecracker: page_handler.py SOCKET MEMORY-FILE."""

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
    while link not in select.select([uffd, link], [], [])[0]:
        try:
            event, address = struct.unpack_from("<B15xQ", os.read(uffd, _MESSAGE_BYTES))
        except BlockingIOError:
            continue
        if event != _EVENT_PAGEFAULT:
            continue
        [region] = (region for region in regions
                    if 0 <= address - region["base_host_virt_addr"] < region["size"])
        length = region["page_size"] * batch_pages
        offset = (address - region["base_host_virt_addr"]) // length * length
        try:
            fcntl.ioctl(uffd, _UFFDIO_COPY, struct.pack(
                "<QQQQq", region["base_host_virt_addr"] + offset,
                source + region["offset"] + offset, length, 0, 0))
        except FileExistsError:
            continue
        if not served:
            print("served", flush=True)
        served = True


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
