"""The help, the manual, the manual page and the completion tell one story."""

import re
import subprocess

import pytest

from harness import CHECKOUT


@pytest.fixture
def flags(vmm):
    """Those of each command, by its help."""
    commands = re.findall(r"^  (\w+)  ", vmm("--help").stdout, re.M)
    assert len(commands) > 15
    return {command: re.findall(r"^  (?:-., )?(--[\w-]+)", vmm("help", command).stdout, re.M)
            for command in [*commands, "firecracker"]}


def missing(words, text):
    return [word for word in words if not re.search(rf"(?<![\w-]){word}(?![\w-])", text)]


@pytest.mark.no_kvm
def test_the_manual_has_every_command_and_flag(flags):
    for command, names in flags.items():
        page = {"firecracker": "api", "stress": "stress"}.get(command, "cli")
        text = "".join((CHECKOUT / f"docs/{name}.md").read_text() for name in {page, "cli"})
        assert not missing([command, *names], text), command


@pytest.mark.no_kvm
def test_so_has_the_manual_page(flags):
    page = re.sub(r"\\f.", "", (CHECKOUT / "vmm/cli/vmm.1").read_text()).replace(r"\-", "-")
    assert not missing([f"vmm {command}" for command in flags if command != "firecracker"], page)
    del flags["stress"]
    assert not missing(sum(flags.values(), []), page)


def test_completion(vmm):
    def complete(*words):
        script = ('source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); '
                  '_vmm "$1" "${@: -1}" "${@: -2:1}"; printf "%s\\n" "${COMPREPLY[@]}"')
        done = subprocess.run(["bash", "-c", script, CHECKOUT / "vmm/cli/vmm.bash", vmm, *words],
                              env=vmm.env, capture_output=True, text=True, check=True)
        assert not done.stderr
        return done.stdout.strip().splitlines()

    vmm.spawn("run", "--name", "my $(vm)", "--builtin", "idle").expect("ready")
    assert complete("st") == ["stats", "stop", "store", "stress"]
    assert complete("run", "--cold") == ["--cold-store", "--cold-store-limit"]
    assert complete("--conf") == ["--config-file"]
    assert complete("restore", "x", "--load", "") == ["lazy", "map", "eager"]
    assert complete("restore", "x", "--load", "=", "m") == ["map"]
    assert complete("run", "--cpu-baseline", "x86-64-v") == ["x86-64-v2", "x86-64-v3"]
    assert complete("stress", "-u", "MIN") == ["MINOR"]
    assert complete("stats", "m") == [r"my\ \$\(vm\)"]
    assert complete("run", "--kernel", "") == complete("exec", "a", "--", "--w") == []
