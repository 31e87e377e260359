"""What a kernel lacks is refused with the remedy, and the doctor says the same beforehand."""

import pytest

from harness import ARCH
from harness.aging import CGROUPS, MIB, ask, run_workload, settle
from harness.kernel import NO_EXITS, RELEASE, checks, has_exits


@pytest.mark.lab_oldest
def test_exit_mode_is_refused_before_any_memory_moves_or_else_works(vmm, tmp_path):
    vm = run_workload(vmm, size=2, hot=1, keys=",wait=1")
    vm.control("snapshot", tmp_path / "snapshot")
    restored = vmm.restore(tmp_path / "snapshot", "--faults", "exit")
    target = vmm.receive("--faults", "exit")
    report = vm.json("migrate", target.address, check=False)
    if has_exits(vmm):
        ask(restored, "v")
        ask(target, "v")
    else:
        assert restored.wait() == 1 and NO_EXITS in restored.stderr
        assert NO_EXITS in report["error"] and report["bytes"] < MIB
        ask(vm, "v")


@pytest.mark.lab
@pytest.mark.lab_oldest
def test_mglru_is_used_only_where_it_sees_the_guest(vmm):
    mglru = checks(vmm)["mglru"]
    done = vmm("run", "--builtin", "hello", "--kernel-aging", check=False)
    if RELEASE >= (6, 12):
        assert (mglru["result"], done.returncode) == ("ok", 0)
    else:
        assert (mglru["result"], done.returncode) == ("limited", 1)
        assert "cannot see a guest's accesses" in mglru["detail"]
        assert "6.12" in mglru["remedy"] and "6.12" in done.stderr


@pytest.mark.lab
@pytest.mark.slow
def test_containers_with_the_same_pid_each_age_their_own_cgroup(vmm):
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    homes = {hot: CGROUPS / f"container-{hot}" for hot in (1, 8)}
    vms = {}
    for hot, home in homes.items():
        home.mkdir()
        # Each monitor is process 1, alone at the top of what it can see of the hierarchy.
        enter = ["unshare", "--pid", "--kill-child", "sh", "-ec",
                 f'echo 0 >{home}/cgroup.procs; exec unshare --cgroup --mount-proc "$@"', "sh",
                 "sh", "-ec", f'umount {CGROUPS}; mount -t cgroup2 none {CGROUPS}; exec "$@"', "sh"]
        vms[hot] = run_workload(vmm, "--kernel-aging", "--aging", "500ms", "--memory-backend",
                                "memfd", size=8, hot=hot, prefix=enter)
        # The second is its porter's.
        assert sorted(child.name for child in home.iterdir() if child.is_dir()) == [
            "libvmm-1", "libvmm-80000000001"]
    # Only the second's guest is large enough for its figure, and only the first's small enough.
    settle(vms[8], "working_set_bytes", 7 * MIB)
    settle(vms[1], "working_set_bytes", 0.5 * MIB, 4 * MIB)
    for hot, vm in vms.items():
        ask(vm, "v")
        vm.send("q")
        assert vm.wait() == 0
        homes[hot].rmdir()


@pytest.mark.lab
@pytest.mark.lab_oldest
def test_the_doctor_knows_what_each_kernel_brought(vmm):
    found = checks(vmm)
    since = {"uffd_minor": (5, 14), "collapse": (6, 1), "uffd_poison": (6, 6), "uffd_move": (6, 8),
             "uffd_write_protect": (5, 19) if ARCH == "amd64" else (6, 10)}
    for name, version in since.items():
        assert found[name]["result"] == ("ok" if RELEASE >= version else "limited"), name
        assert RELEASE >= version or "%d.%d or later" % version in found[name]["remedy"]


@pytest.mark.lab
def test_a_host_without_the_userfaultfd_device_is_not_told_to_open_it(vmm):
    hidden = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /dev; exec "$@"', "sh"]
    assert checks(vmm, prefix=hidden)["userfaultfd"]["result"] == "ok"
    check = checks(vmm, prefix=[*hidden, "setpriv", "--bounding-set=-sys_ptrace"])["userfaultfd"]
    assert check["result"] == "failed" and "Linux 6.1" in check["detail"]
    assert "vm.unprivileged_userfaultfd" in check["remedy"] and "setfacl" not in check["remedy"]
