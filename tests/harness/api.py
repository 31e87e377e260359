"""A client for the control socket that holds every answer against docs/openapi.yaml."""

import functools
import http.client
import importlib
import json
import re
import socket
from pathlib import Path
from typing import Any

from lab.paths import CHECKOUT

from .process import TIMEOUT_S, Process, wait_until
from .vm import Vmm

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,), "array": (list,), "string": (str,), "boolean": (bool,), "integer": (int,),
    "number": (int, float)}


@functools.cache
def spec() -> Any:
    yaml = importlib.import_module("yaml")  # late, as most labs never need it
    return yaml.load((CHECKOUT / "docs/openapi.yaml").read_text(), yaml.CSafeLoader)


def resolve(node: Any) -> Any:
    if "$ref" not in node:
        return node
    return functools.reduce(dict.__getitem__, node["$ref"].split("/")[1:], spec())


def check_schema(value: Any, schema: Any, where: str = "answer") -> None:
    """Stricter than OpenAPI in one way: a field that is not described is an error."""
    schema = resolve(schema)
    if value is None:
        assert schema.get("nullable"), f"{where} is null"
        return
    schema = resolve(schema.get("allOf", [schema])[0])
    assert type(value) in _TYPES[schema["type"]], f"{where} is {value!r}"
    assert value in schema.get("enum", [value]), f"{where} is {value!r}"
    assert schema.get("minimum", value) == value or schema["minimum"] < value, where
    if isinstance(value, list):
        for item in value:
            check_schema(item, schema["items"], f"{where}[]")
    if isinstance(value, dict):
        assert not set(schema.get("required", [])) - set(value), f"{where} lacks a field: {value}"
        for key, item in value.items():
            inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
            assert inner, f"{where}.{key} is not described"
            if inner is not True:
                check_schema(item, inner, f"{where}.{key}")


def _responses(method: str, path: str) -> Any:
    for template, operations in spec()["paths"].items():
        if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), path) and method in operations:
            return operations[method]["responses"]
    return {"400": spec()["components"]["responses"]["Fault"]}


def connect(path: Path) -> socket.socket:
    stream = socket.socket(socket.AF_UNIX)
    stream.settimeout(TIMEOUT_S)
    try:
        stream.connect(str(path))
    except OSError:
        stream.close()
        raise
    return stream


class Api:
    def __init__(self, path: Path) -> None:
        self.path = path

    def answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.path)) == 0

    def request(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """`body` is sent as JSON, unless it is bytes."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body, default=str).encode()
        connection = http.client.HTTPConnection("localhost")
        with connect(self.path) as connection.sock:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            data = response.read()
        described = _responses(method.lower(), path.partition("?")[0])
        assert str(response.status) in described, (method, path, response.status, data)
        content = resolve(described[str(response.status)]).get("content")
        if not content:
            assert not data
            return response.status, None
        kind = response.headers.get_content_type()
        value = json.loads(data) if kind == "application/json" else data.decode()
        check_schema(value, content[kind]["schema"])
        return response.status, value

    def call(self, method: str, path: str, body: Any = None) -> Any:
        status, value = self.request(method, path, body)
        assert status < 300, f"{method} {path}: {value}"
        return value

    def refusal(self, method: str, path: str, body: Any = None) -> str:
        status, value = self.request(method, path, body)
        assert status == 400, f"{method} {path} {body} gave {status}"
        return str(value["fault_message"])

    def get(self, route: str) -> Any:
        return self.call("GET", route)

    def put(self, route: str, **body: Any) -> Any:
        return self.call("PUT", route, body)

    def patch(self, route: str, **body: Any) -> Any:
        return self.call("PATCH", route, body)

    def start(self) -> None:
        self.put("/actions", action_type="InstanceStart")


class Monitor(Process, Api):
    """`vmm --api-sock PATH ARGS`, once it listens."""

    def __init__(self, vmm: Vmm, *args: object, **popen: Any) -> None:
        Api.__init__(self, vmm.socket_path())
        Process.__init__(self, [vmm, "--api-sock", self.path, *args], env=vmm.env, **popen)
        vmm.adopt(self)
        wait_until(self._listening, what="the control socket")

    def _listening(self) -> bool:
        assert self.running, self.report()
        return self.answers()
