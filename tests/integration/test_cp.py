"""`vmm cp` out of a guest that sends whatever it likes."""

import os
import socket
import stat
import struct
import tarfile

import pytest

from harness import TIMEOUT_S
from harness.images import archive, entry

pytestmark = pytest.mark.outside

OUTPUT, EXIT = 4, 6


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/into").mkdir(parents=True)
    (tmp_path / "home/secret").write_text("mine")
    yield tmp_path / "home"
    assert (tmp_path / "home/secret").read_text() == "mine"
    assert (tmp_path / "home/secret").stat().st_nlink == 1
    assert sorted(os.listdir(tmp_path / "home")) == ["into", "secret"]
    assert os.listdir(tmp_path / "home/into") in ([], ["asked"])


def fetch(vmm, home, entries):
    """Plays the monitor and its agent for `vmm cp VM:/asked into`."""
    with socket.socket(socket.AF_UNIX) as control:
        control.bind(str(path := vmm.socket_path()))
        control.listen()
        control.settimeout(TIMEOUT_S)
        client = vmm.spawn("cp", f"{path}:/asked", home / "into")
        agent, theirs = socket.socketpair()
        with control.accept()[0] as request, theirs:
            request.recv(4096)
            socket.send_fds(request, [b"HTTP/1.1 204 No Content\r\n\r\n"], [theirs.fileno()])
    with agent:
        data = archive(entries)
        frames = [struct.pack("<HHI", OUTPUT, 1, len(part)) + part
                  for part in (data[at:at + 65536] for at in range(0, len(data), 65536))]
        agent.sendall(b"".join(frames) + struct.pack("<HHI", EXIT, 0, 0))
        client.wait()
    return client


def test_only_what_was_asked_for_arrives_and_with_no_privilege(vmm, home):
    client = fetch(vmm, home, [
        entry("./", mode=0o777), entry("./other", b"1"), entry(f"{home}/secret", b"theirs"),
        entry("./asked/", mode=0), entry("./asked/su", b"1", mode=0o6755, uid=1234)])
    assert client.wait() == 0, client.stderr
    status = (home / "into/asked/su").stat()
    assert (stat.S_IMODE(status.st_mode) & 0o7000, status.st_uid) == (0, os.geteuid())
    assert (home / "into").stat().st_mode & 0o022 == 0


def test_a_link_from_one_copy_does_not_lead_the_next_one_out(vmm, home):
    assert fetch(vmm, home, [entry("./asked/out", linkname=str(home))]).wait() == 0
    assert fetch(vmm, home, [entry("./asked/out/secret", b"theirs")]).wait() == 1
    assert fetch(vmm, home, [entry("./asked/out", b"file")]).wait() == 0


@pytest.mark.parametrize("entries", [
    lambda home: [entry("./asked/../../../../secret", b"theirs")],
    lambda home: [entry("./asked", linkname=str(home)), entry("./asked/secret", b"theirs")],
    lambda home: [entry("./asked", type=tarfile.LNKTYPE, linkname=f"{home}/secret")],
    lambda home: [entry("./asked/disk", type=tarfile.BLKTYPE, devmajor=8)],
    lambda home: [entry("./asked/" + "a/" * 300)],
    lambda home: [entry("./something-else")],
])
def test_a_stream_that_reaches_out_is_refused_whole(vmm, home, entries):
    client = fetch(vmm, home, entries(home))
    assert client.wait() == 1 and client.stderr.count("\n") == 1, client.stderr
    assert not os.listdir(home / "into")
