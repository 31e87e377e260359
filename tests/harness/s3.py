"""An S3 server that can be made to misbehave. tests/harness/servers.py has real ones."""

import contextlib
import hashlib
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from .network import private_if_root
from .vm import Vmm

FAULTS = ("500", "503", "cut", "lost answer", "short", "flip")
PAGE_KEYS = 3


@dataclass
class Request:
    method: str
    key: str  # or of a listing, its prefix
    client: str  # its access key


Answer = tuple[int, dict[str, str], bytes]


def _error(status: int, code: str) -> Answer:
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def _flipped(data: bytes) -> bytes:
    at = random.Random(data[:64]).randrange(len(data) * 8)
    return data[:at // 8] + bytes([data[at // 8] ^ 1 << at % 8]) + data[at // 8 + 1:]


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects: dict[str, tuple[bytes, float]] = {}
        self.lock = threading.Lock()
        self.log: list[Request] = []
        self.fired = Counter[str]()
        self.honours_conditions = True
        self.skew_s = 0.0  # of its clock
        # Is called before each request, may block, and returns one of FAULTS or None.
        self.meddle: Callable[[Request], str | None] = lambda _: None

    def keys(self, folder: str) -> list[str]:
        with self.lock:
            return sorted(key for key in self.objects if f"/{folder}/" in key)

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _list(self, prefix: str, after: str) -> Answer:
        keys = sorted(key for key in self.server.objects if key.startswith(prefix) and key > after)
        text = f"<ListBucketResult><IsTruncated>{str(len(keys) > PAGE_KEYS).lower()}</IsTruncated>"
        for key in keys[:PAGE_KEYS]:
            data, modified = self.server.objects[key]
            date = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(modified))
            text += (f"<Contents><Key>{escape(key)}</Key><LastModified>{date}</LastModified>"
                     f"<Size>{len(data)}</Size></Contents>")
        if len(keys) > PAGE_KEYS:
            text += f"<NextContinuationToken>{escape(keys[PAGE_KEYS - 1])}</NextContinuationToken>"
        return 200, {}, f"{text}</ListBucketResult>".encode()

    def _act(self, key: str, body: bytes) -> Answer:
        objects, headers = self.server.objects, self.headers
        data = objects[key][0] if key in objects else None
        tag = "" if data is None else f'"{hashlib.md5(data[:65536]).hexdigest()}"'
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, {}, b""
        if self.command == "PUT":
            if headers["x-amz-content-sha256"] != hashlib.sha256(body).hexdigest():
                return _error(400, "XAmzContentSHA256Mismatch")
            if self.server.honours_conditions and (headers.get("If-Match", tag) != tag
                                                   or (tag and headers["If-None-Match"])):
                return _error(412, "PreconditionFailed") if tag else _error(404, "NoSuchKey")
            objects[key] = body, time.time() + self.server.skew_s
            return 200, {}, b""
        if data is None:
            return _error(404, "NoSuchKey")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            return 206, {}, data[int(span[1]):int(span[2]) + 1]
        return 200, {"ETag": tag}, data

    def _serve(self) -> None:
        url, server = urlsplit(self.path), self.server
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        bucket, _, key = unquote(url.path)[1:].partition("/")
        length = int(self.headers.get("Content-Length", 0))
        client = re.search("Credential=([^/]*)", self.headers.get("Authorization", ""))
        request = Request(self.command, query.get("prefix", key), client[1] if client else "")
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        server.log.append(request)
        if fault := server.meddle(request):
            server.fired[fault] += 1
        if fault == "cut":
            raise ConnectionError

        with server.lock:
            if fault in ("500", "503"):
                answer = _error(int(fault), "SlowDown")
            elif bucket != "bucket":
                answer = _error(404, "NoSuchBucket")
            elif "list-type" in query:
                answer = self._list(request.key, query.get("continuation-token", ""))
            else:
                answer = self._act(key, _flipped(body) if body and fault == "flip" else body)
        status, headers, data = answer
        if fault == "lost answer":
            raise ConnectionError
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = fault == "short"
        self.wfile.write(data[:len(data) // 2] if fault == "short" else
                         _flipped(data) if fault == "flip" and data and status < 300 else data)

    do_GET = do_PUT = do_DELETE = _serve


def credentials(port: int, client: str = "vmm-test") -> dict[str, str]:
    return {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_ACCESS_KEY_ID": client,
            "AWS_SECRET_ACCESS_KEY": "not-a-secret", "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"}


@contextlib.contextmanager
def serve(vmm: Vmm) -> Iterator[Server]:
    """`vmm` can then use s3://bucket."""
    with private_if_root(), Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        vmm.env.update(credentials(server.server_port))
        try:
            yield server
        finally:
            server.shutdown()
