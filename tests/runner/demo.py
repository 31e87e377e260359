"""Runs Redis from a container image, forks it and migrates it, and shows that it keeps its data."""

import socket
import sys

from harness import TIMEOUT_S, Vmm, wait_until
from harness.images import LAB_FLAGS, free_port, redis_image, use_image


def ask_redis(port: int, request: str) -> str:
    def attempt() -> str:
        try:
            with socket.create_connection(("127.0.0.1", port), TIMEOUT_S) as redis:
                redis.sendall(f"{request}\r\n".encode())
                reply = redis.makefile()
                first = reply.readline()
                return (reply.readline() if first.startswith("$") else first[1:]).strip()
        except OSError:
            return ""

    answer = wait_until(attempt, what="Redis")
    print(f"$ redis-cli -p {port} {request}\n{answer}")
    return answer


def main() -> int:
    with Vmm() as vmm:
        def start(name: str, *words: str, hidden: list[str] | None = None) -> None:
            print("\n$ vmm", *words)
            print(vmm(*words, *(hidden or [])).stdout, end="")
            vmm.adopt_detached(name)

        image = use_image(vmm, redis_image())
        first, forked, moved = free_port(), free_port(), free_port()
        start("db", "run", "--image", image, "--name", "db", "-p", f"{first}:6379", "--detach",
              hidden=LAB_FLAGS)
        ask_redis(first, "SET visits 41")

        start("trial", "fork", "db", "--name", "trial", "-p", f"{forked}:6379")
        answers = [ask_redis(forked, "INCR visits"), ask_redis(first, "GET visits")]

        print(f"\n$ vmm receive unix:SOCKET -p {moved}:6379 &\n$ vmm migrate db unix:SOCKET")
        report = vmm.json("migrate", "db", vmm.receive("-p", f"{moved}:6379").address)
        print(f"Moved {report['bytes'] / 2**20:.0f} MiB of memory and disks in "
              f"{report['total_ms']:.0f} ms. The guest stood still for "
              f"{report['downtime_ms']:.1f} ms.")
        answers.append(ask_redis(moved, "GET visits"))

    if answers != ["42", "41", "41"]:
        print("\nRedis has lost its data.", file=sys.stderr)
        return 1
    print("\nThe fork went its own way, and the original moved with its data intact.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
