"""On port 53: gives every name the address in argv over UDP, and counts a stream's bytes."""

import select
import socket
import sys

names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("127.0.0.53", 53))
counter = socket.create_server((sys.argv[1], 53))
print("listening", flush=True)
while True:
    if counter in select.select([names, counter], [], [])[0]:
        with counter.accept()[0] as stream:
            stream.sendall(b"%d\n" % sum(map(len, iter(lambda: stream.recv(1 << 20), b""))))
        continue
    query, asker = names.recvfrom(512)
    question = query[12:query.index(0, 12) + 5]
    record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(sys.argv[1])
    answers = [record] if question[-3] == 1 else []
    names.sendto(query[:2] + b"\x81\x80\0\1\0" + bytes([len(answers)]) + bytes(4) + question
                 + b"".join(answers), asker)
