"""Converting and caching container images. test_sandbox.py runs them."""

import json
import os
import stat
import subprocess
import tarfile

import pytest

from harness import ARCH, CHECKOUT, build_dir
from harness.images import entry, registry, write_oci
from harness.installs import sh
from lab.debian import BASE_SUITE, sources

pytestmark = pytest.mark.outside

CAPABILITY = "\x01\0\0\x02\0\x20" + "\0" * 14


def roots(vmm):
    return sorted(vmm.folder.glob("cache/vmm/*/images/*/root"))


def listing(root):
    """The mode, the owner and any link's target of each path."""
    lines = subprocess.check_output(["unsquashfs", "-lln", "-d", "", root], text=True,
                                    errors="surrogateescape").splitlines()
    found = {}
    for line in lines:
        mode, owner = line.split()[:2]
        if " /root" in line:
            name, _, target = line[line.index(" /root") + 6:].partition(" -> ")
            found[name or "/"] = " ".join(filter(None, (mode, owner, target)))
    return found


def contents(root, name):
    return subprocess.check_output(["unsquashfs", "-cat", root, name])


def failure(vmm, *args, **options):
    done = vmm(*args, check=False, **options)
    assert done.returncode and done.stderr.count("\n") == 1, done
    return done.stderr


def test_layers_come_out_right(vmm, tmp_path):
    lower = [
        entry("./", mode=0o751), entry("usr/lib/"), entry("lib", linkname="usr/lib"),
        entry("gone", b"1"), entry("old/a", b"1"), entry("opaque/a", b"1"), entry("merged/a", b"1"),
        entry("first", b"shared", uid=5), entry("second", type=tarfile.LNKTYPE, linkname="first"),
        entry("third", type=tarfile.LNKTYPE, linkname="/first"), entry("becomes-file/a", b"1"),
        entry("su", b"x", mode=0o4755, uid=3_000_000, gid=42, uname="root", pax_headers={
            "SCHILY.xattr.security.capability": CAPABILITY, "SCHILY.xattr.user.note": "kept",
            "SCHILY.xattr.trusted.overlay.redirect": "/x"}),
        entry("fifo", type=tarfile.FIFOTYPE), entry("null", type=tarfile.CHRTYPE, devmajor=1,
                                                    devminor=3),
    ]
    upper = [
        entry(".wh.gone"), entry(".wh.old"), entry("opaque/b", b"2"), entry("opaque/.wh..wh..opq"),
        entry("merged/", mode=0o1777, uid=7), entry("merged/b", b"2"), entry("first", b"new"),
        entry("lib/through", b"2"), entry("becomes-file", b"2"), entry("é \udcff" + "n" * 200),
    ]
    vmm("image", "pull", write_oci(tmp_path, [lower, upper]))

    [root] = roots(vmm)
    file, folder = "-rw-r--r-- 0/0", "drwxr-xr-x 0/0"
    assert listing(root) == {
        "/": "drwxr-x--x 0/0", "/tmp": "drwxrwxrwt 0/0", "/merged": "drwxrwxrwt 7/0",
        **dict.fromkeys(["/dev", "/proc", "/sys", "/usr", "/usr/lib", "/opaque"], folder),
        **dict.fromkeys(["/opaque/b", "/merged/a", "/merged/b", "/first", "/usr/lib/through",
                         "/becomes-file", "/é \udcff" + "n" * 200], file),
        **dict.fromkeys(["/second", "/third"], "-rw-r--r-- 5/0"),
        "/lib": "lrwxrwxrwx 0/0 usr/lib", "/su": "-rwsr-xr-x 3000000/42",
        "/fifo": "prw-r--r-- 0/0", "/null": "crw-r--r-- 0/0"}
    assert (contents(root, "root/first"), contents(root, "root/third")) == (b"new", b"shared")

    out = tmp_path / "out"
    subprocess.run(["unsquashfs", "-q", "-n", "-d", out, *([] if os.geteuid() == 0 else ["-u"]),
                    root, "root/su", "root/second", "root/third"], check=True)
    assert (out / "root/second").samefile(out / "root/third")
    assert os.getxattr(out / "root/su", "user.note") == b"kept"
    if os.geteuid() == 0:
        assert sorted(os.listxattr(out / "root/su")) == ["security.capability", "user.note"]
        assert os.getxattr(out / "root/su", "security.capability") == CAPABILITY.encode()


def test_no_entry_escapes(vmm, tmp_path):
    victim = tmp_path / "victim"
    victim.mkdir()
    (victim / "secret").write_text("host")
    layer = [entry("../../settings", b"1"), entry(f"{victim}/absolute", b"1"),
             entry("out", linkname=str(victim)), entry("out/secret", b"image"),
             entry("up", linkname="../../.."), entry("up/top", b"1")]
    vmm("image", "pull", write_oci(tmp_path / "oci", [layer, [entry("out/.wh.secret")]]))

    assert os.listdir(victim) == ["secret"] and (victim / "secret").read_text() == "host"
    [root] = roots(vmm)
    assert {"/settings", "/top", f"{victim}/absolute"} <= set(listing(root))
    assert f"{victim}/secret" not in listing(root)
    assert contents(root, "settings").startswith(b"ePATH=")


@pytest.mark.parametrize("layer, top, config, cause", [
    ([], {"architecture": "s390x"}, {},
     f"is for linux/s390x; this host needs one for linux/{ARCH}"),
    ([], {"rootfs": {"diff_ids": ["sha256:" + "0" * 64]}}, {}, "not the one that its config"),
    ([], {}, {"Env": ["A=\0"]}, "its Env is not text"),
    ([entry("a", type=tarfile.LNKTYPE, linkname="/etc/passwd")], {}, {}, "which is not a file"),
    ([entry("a", linkname="b"), entry("b", linkname="a"), entry("a/c")], {}, {}, "form a loop"),
    ([entry("a/" * 300 + "b")], {}, {}, "nested more than 256"),
    ([entry("a", pax_headers={"comment": "x" * (2 << 20)})], {}, {}, "has a header of"),
])
def test_a_bad_image_is_refused_in_one_line(vmm, tmp_path, layer, top, config, cause):
    assert cause in failure(vmm, "image", "pull", write_oci(tmp_path, [layer], top, **config))
    assert not roots(vmm) and not list(vmm.folder.glob("cache/vmm/*/work"))


def test_what_is_missing_is_named_with_its_remedy(vmm, tmp_path):
    assert "write docker://redis" in failure(vmm, "run", "--image", "redis", cwd=tmp_path)
    assert "cannot find the image" in failure(vmm, "run", "--image", f"oci:{tmp_path}/no")
    assert "docker-archive:/etc/passwd" in failure(vmm, "run", "--image", "/etc/passwd")
    assert "vmm image list" in failure(vmm, "image", "rm", "docker://nothing")

    image = write_oci(tmp_path / "oci", [[]])
    vmm.env["PATH"] = str(tmp_path)
    assert "install Debian's python3 package" in failure(vmm, "image", "pull", image)
    (tmp_path / "python3").symlink_to("/usr/bin/python3")
    assert "install Debian's skopeo package" in failure(vmm, "image", "pull", image)
    assert "install Debian's passt package" in failure(vmm, "run", "--builtin=idle", "--net=user")


def test_a_full_disk_is_named(vmm, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/large").write_bytes(os.urandom(3 << 20))
    (vmm.folder / "cache").mkdir()
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1M none "$0" && exec "$@"',
             vmm.folder / "cache"]
    for image in (tmp_path / "files", write_oci(tmp_path, [[entry("a", os.urandom(3 << 20))]])):
        assert "there is no room in" in failure(vmm, "image", "pull", image, prefix=small)


def test_one_image_from_three_places_is_stored_once(vmm, tmp_path):
    local = write_oci(tmp_path / "my image", [[entry("a", b"1")]], Cmd=["a"])
    with registry(vmm) as address:
        places = [f"docker://{address}/app:1", f"docker-archive:{tmp_path}/app.tar"]
        for place in places:
            subprocess.run(["skopeo", "copy", "-q", local, place], env=vmm.env, check=True)
        for place in (local, *places):
            vmm("image", "pull", place)
        assert "check its name" in failure(vmm, "image", "pull", f"docker://{address}/app:2")

    images = json.loads(vmm("image", "list", "--json").stdout)
    assert {image["image"] for image in images} == {local, *places}
    assert len(roots(vmm)) == 1 and images[0]["digest"][:12] in vmm("image", "list").stdout
    vmm("image", "rm", places[0])
    assert len(roots(vmm)) == 1
    vmm("image", "rm", images[0]["digest"][:12])
    assert not roots(vmm) and vmm.json("image", "list") == []


def test_a_folder_is_converted_again_only_when_it_or_its_disk_has_changed(vmm, tmp_path):
    def convert():
        assert "has no command" in failure(vmm, "run", "--image", tmp_path / "files")
        [root] = roots(vmm)
        return root, root.stat().st_ctime_ns

    (tmp_path / "files/sub").mkdir(parents=True)
    (tmp_path / "files/sub/a").write_text("one")
    (tmp_path / "files/link").symlink_to("/etc/passwd")
    (tmp_path / "guest").mkdir()
    (tmp_path / "guest/initrd").write_bytes(b".+images\0")
    (tmp_path / "guest/kernel").touch()
    vmm.env["VMM_GUEST_DIR"] = str(tmp_path / "guest")

    root, made = convert()
    assert convert() == (root, made)
    assert listing(root)["/link"] == "lrwxrwxrwx 0/0 /etc/passwd"
    with open(root, "r+b") as damaged:
        damaged.write(b"junk")
    assert contents(convert()[0], "root/sub/a") == b"one"
    (tmp_path / "files/sub/a").write_text("two")
    assert contents(convert()[0], "root/sub/a") == b"two"


@pytest.mark.slow
def test_debian_as_buildah_builds_it_and_as_an_ordinary_user_converts_it(vmm, tmp_path):
    def run(*words):
        return sh(*words, env=vmm.env, cwd=tmp_path).strip()

    def buildah(*words):
        return run("buildah", "--root", tmp_path / "storage", "--runroot", tmp_path / "run",
                   "--storage-driver", "vfs", *words)

    (tmp_path / "sources.list").write_text(sources(BASE_SUITE))
    run("mmdebstrap", "--variant=essential", "--include=iputils-ping", BASE_SUITE, "root.tar",
        "sources.list")
    box = buildah("from", "scratch")
    buildah("add", box, "root.tar", "/")
    buildah("commit", box, "base")
    box = buildah("from", "base")
    run("rm", "-r", buildah("mount", box) + "/usr/share/doc")
    buildah("config", "--user", "nobody", "--workingdir", "/srv", box)
    with registry(vmm) as address:
        buildah("commit", box, f"docker://{address}/debian")
        run("meson", "install", "-C", build_dir(), "--no-rebuild", "--destdir", vmm.folder)
        run("chown", "-R", "1234:1234", vmm.folder)
        run("setpriv", "--reuid=1234", "--regid=1234", "--clear-groups", "env", "-C", "/",
            vmm.folder / "usr/local/bin/vmm", "image", "pull", f"docker://{address}/debian")

    [root] = roots(vmm)
    found = listing(root)
    with tarfile.open(tmp_path / "root.tar") as original:
        for info in original:
            name = os.path.normpath("/" + info.name)
            if name.startswith("/usr/share/doc/") or name == "/usr/share/doc":
                assert name not in found
            elif not info.issym():
                assert found[name][1:] == f"{stat.filemode(info.mode)[1:]} {info.uid}/{info.gid}"
    assert contents(root, "settings").endswith(b"w/srv\0unobody\0")
    run("unsquashfs", "-d", "out", root, "root/usr/bin/ping")
    assert os.getxattr(tmp_path / "out/root/usr/bin/ping", "security.capability")


def test_the_python_package_installs_with_pip(tmp_path):
    sh("cp", "-r", "--parents", "pyproject.toml", "vmm/python", tmp_path, cwd=CHECKOUT)
    sh("/usr/bin/python3", "-m", "pip", "install", "--no-index", "--no-build-isolation", "--target",
       tmp_path / "site", tmp_path)
    assert (tmp_path / "site/libvmm/py.typed").exists()
    assert sh("/usr/bin/python3", "-c", "from libvmm import Sandbox; print(Sandbox.__name__)",
              cwd=tmp_path / "site") == "Sandbox\n"
