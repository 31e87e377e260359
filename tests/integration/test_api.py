"""The control socket as an HTTP server, and docs/openapi.yaml against it. No guest is needed."""

import contextlib
import http.client
import json
import re
import stat
import subprocess

import pytest

from harness import CHECKOUT
from harness.api import Api, Monitor, connect, resolve, spec
from lab.debian import run
from lab.paths import cached

MACHINE = b'{"vcpu_count": 2, "mem_size_mib": 64}'


@pytest.fixture
def monitor(vmm):
    return Monitor(vmm, cwd=vmm.folder)


def operations():
    for template, item in spec()["paths"].items():
        for method, operation in item.items():
            if method != "parameters":
                yield method.upper(), re.sub(r"\{\w+\}", "x", template), operation


def example(schema):
    """The least that has the right shape."""
    schema = resolve(schema)
    if schema["type"] == "object":
        return {key: example(schema["properties"][key]) for key in schema.get("required", [])}
    return schema.get("enum", [{"string": "x", "boolean": False, "array": [],
                                "integer": schema.get("minimum")}[schema["type"]]])[0]


def mistakes(schema):
    """Values that are each wrong in one way, with what the refusal must say."""
    schema = resolve(schema)
    if schema.get("x-refused"):
        yield "wanted", "vmm does not support"
        return
    yield 1.5, {"object": "object", "array": "must be a list", "string": "must be a string",
                "boolean": "true or false", "integer": "whole number"}[schema["type"]]
    if "enum" in schema:
        yield "other", f"one of {'|'.join(schema['enum'])},"
    if "maximum" in schema:
        yield schema["maximum"] + 1, f"from {schema['minimum']} to {schema['maximum']}"
    elif "minimum" in schema:
        yield schema["minimum"] - 1, f"at least {schema['minimum']}"
    if "maxItems" in schema:
        yield [example(schema["items"])] * (schema["maxItems"] + 1), f"most {schema['maxItems']} "
    if "items" in schema:
        yield from (([value], words) for value, words in mistakes(schema["items"]))
    if "properties" in schema:
        least = example(schema)
        yield least | {"zzz": 1}, "unknown field 'zzz'"
        for key in least:
            yield least | {key: None}, f"{key} is missing"
        for key, inner in schema["properties"].items():
            yield from ((least | {key: value}, words) for value, words in mistakes(inner))


def body_schema(operation):
    return operation["requestBody"]["content"]["application/json"]["schema"]


@pytest.mark.no_kvm
def test_the_server_checks_what_the_description_says(monitor):
    count = 0
    for method, path, operation in operations():
        if "requestBody" in operation:
            for body, words in mistakes(body_schema(operation)):
                if body != 1.5:
                    assert words in monitor.refusal(method, path, body), (method, path, body)
                    count += 1
    assert count > 300


@pytest.mark.no_kvm
def test_the_description_lacks_no_route_or_field():
    source = "".join(path.read_text() for path in (CHECKOUT / "vmm/api").glob("*.c"))
    routes = set(re.findall(r'\{"([A-Z]+)", "(/[^"]*)", (?!unplug)\w+,', source.replace("*", "x")))
    assert routes == {(method, path) for method, path, _ in operations()}
    described = {key for schema in spec()["components"]["schemas"].values()
                 for key in schema["properties"]}
    assert set(re.findall(r'\.name = "(.+?)"', source)) <= described


@pytest.mark.outside
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_validator_accepts_the_description(tmp_path):
    package = "@redocly/cli@1.34.5"
    tool = cached("redocly", package, lambda folder: run(
        "npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, package))

    def lint(path):
        return subprocess.run(["unshare", "--map-root-user", "--net", "env",
                               "REDOCLY_TELEMETRY=off", tool / "node_modules/.bin/redocly", "lint",
                               "--extends=minimal", path], text=True, capture_output=True)

    good = lint(CHECKOUT / "docs/openapi.yaml")
    assert good.returncode == 0, good
    (bad := tmp_path / "bad.yaml").write_text((CHECKOUT / "docs/openapi.yaml").read_text().replace(
        "{type: object, nullable: true, allOf", "{nullable: true, allOf"))
    assert lint(bad).returncode == 1


def test_routes_keep_to_their_time(vmm, monitor):
    running = vmm.run("--builtin", "idle")
    running.expect("ready")
    for method, path, operation in operations():
        if when := operation.get("x-when"):
            body = example(body_schema(operation)) if "requestBody" in operation else None
            wrong = monitor if when == "after" else Api(running.api_sock)
            assert f"not supported {'before' if when == 'after' else 'after'} starting" in \
                wrong.refusal(method, path, body), (method, path)


@pytest.mark.no_kvm
def test_what_is_lacking_is_refused_by_name(monitor):
    names = {"/pmem": "pmem", "/hotplug": "memory hotplug",
             "/balloon/hinting": "free page hinting"}
    assert list(names) == spec()["x-refused-paths"]
    for path, name in names.items():
        assert f"does not support {name}" in monitor.refusal("PUT", path, {"a": 1})
        assert f"does not support {name}" in monitor.refusal("GET", f"{path}/below")
    assert "unplugging" in monitor.refusal("DELETE", "/drives/x")
    monitor.put("/machine-config", vcpu_count=1, mem_size_mib=64, cpu_template="None")


@pytest.mark.no_kvm
def test_mistakes_are_explained(monitor):
    for method, path, body, words in [
        ("GET", "/machine_config", None, "did you mean /machine-config?"),
        ("POST", "/actions", None, "did you mean PUT?"),
        ("PUT", "/machine-config", {"vcpu_cont": 1}, "did you mean vcpu_count?"),
        ("PUT", "/machine-config", {"vcpu_count": "1"}, "without quotes"),
        ("PUT", "/machine-config", b'{\n "vcpu_count": 1,\n}', "line 3, column 1"),
        ("PUT", "/machine-config", b'{"smt": true, "smt": false}', "duplicate"),
        ("PUT", "/machine-config", b"[" * 17 + b"]" * 17, "more than 16 levels"),
        ("PUT", "/machine-config", b" " * 51201, "limit of 51200 bytes"),
        ("PUT", "/machine-config", {"\x1b[2J": 1}, "unknown field '?[2J'"),
        ("GET", "/heat?cells=many", None, "cells must be a whole number"),
        ("GET", "/heat?cell=1", None, "did you mean cells?"),
        ("GET", "/" + "a" * 300, None, "longer than 255"),
        ("GET", "/%ff%fe", None, "no route /??"),
    ]:
        assert words in monitor.refusal(method, path, body)


@pytest.mark.no_kvm
def test_the_body_limit_can_be_raised(vmm):
    monitor = Monitor(vmm, "--http-api-max-payload-size", 200000)
    monitor.call("PUT", "/machine-config", MACHINE.ljust(200000))
    assert "200000" in monitor.refusal("PUT", "/machine-config", MACHINE.ljust(200001))


def head(length, extra=""):
    return (f"PUT /machine-config HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n{extra}\r\n"
            .encode())


def answer(stream):
    response = http.client.HTTPResponse(stream)
    response.begin()
    return response.status, response.read()


@pytest.mark.no_kvm
def test_requests_as_clients_send_them(monitor):
    with connect(monitor.path) as stream:  # one connection, kept alive throughout
        for byte in head(len(MACHINE)) + MACHINE:
            stream.sendall(bytes([byte]))
        assert answer(stream)[0] == 204

        stream.sendall(head(len(MACHINE), "Expect: 100-continue\r\n"))
        assert stream.recv(100).startswith(b"HTTP/1.1 100")
        stream.sendall(MACHINE)
        assert answer(stream)[0] == 204

        stream.sendall(b"PUT /machine-config HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
                       b"1\r\n{\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(MACHINE) - 1, MACHINE[1:]))
        assert answer(stream)[0] == 204

        for body in (b"\xef\xbb\xbf" + MACHINE + b"\r\n", MACHINE.decode().encode("utf-16")):
            stream.sendall(head(len(body)) + body)
            assert answer(stream)[0] == 204

        stream.sendall(head(1) + b"{")
        assert answer(stream)[0] == 400

        for target in (b"/machine-config/", b"//machine-config", b"http://x/machine-config"):
            stream.sendall(b"GET %s HTTP/1.1\r\n\r\n" % target)
            assert json.loads(answer(stream)[1])["vcpu_count"] == 2


@pytest.mark.no_kvm
def test_a_huge_body_is_refused_before_it_is_sent(monitor):
    with connect(monitor.path) as stream:
        stream.sendall(head(1 << 40))
        status, body = answer(stream)
    assert status == 400 and b"limit" in body


@pytest.mark.no_kvm
def test_stuck_and_rude_clients_block_no_one(monitor):
    with contextlib.ExitStack() as streams:
        for i in range(100):  # more than the limit of 64
            stream = streams.enter_context(connect(monitor.path))
            with contextlib.suppress(OSError):
                stream.sendall([b"", b"GET / HT", head(100) + b"{", b"\0\xff\r\n\r\n",
                                b"GET /" + b"a" * 40000, b"GET /metrics HTTP/1.1\r\n\r\n" * 500
                                ][i % 6])
        assert monitor.get("/")["state"] == "Not started"
        monitor.put("/vm/stop")
        assert monitor.wait() == 0
    assert not monitor.path.exists()


@pytest.mark.no_kvm
def test_only_the_owner_can_connect(vmm):
    assert stat.S_IMODE(Monitor(vmm, umask=0).path.stat().st_mode) == 0o600
