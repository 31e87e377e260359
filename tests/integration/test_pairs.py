"""Every pair of features works, or is refused up front as the manual's table says."""

import contextlib
import functools
import itertools
import mmap
import re

import pytest

from harness import CHECKOUT, migrate, wait_until
from harness.aging import ask, host_setting, zram_swap
from harness.snapshots import page_handler

# The first of each is what a user gets without asking.
FEATURES = {
    "backing": ["default", "anon", "memfd", "hugetlb"],
    "load": ["boot", "lazy", "eager", "map", "outside"],
    "faults": ["per-vcpu", "exit"],
    "aging": ["ageless", "by-page", "by-kernel"],
    "balloon": ["plain", "balloon"],
    "save": ["unsaved", "live", "diff"],
    "move": ["unmoved", "precopy", "postcopy", "auto"],
}
FEATURE_OF = {value: feature for feature, values in FEATURES.items() for value in values}
NEEDS = {
    "lazy": "take pages on demand",
    "map": "be a mapped snapshot",
    "outside": "be served from outside",
    "exit": "use exit mode",
    "by-page": "be aged page by page",
    "by-kernel": "be limited or aged by the kernel",
}
FLAGS = {
    **{name: ["--memory-backend", name] for name in FEATURES["backing"][1:]},
    "exit": ["--faults", "exit"],
    "by-page": ["--reclaim-after", "200ms"],
    "by-kernel": ["--kernel-aging", "--reclaim-after", "1s"],
}
IN_THE_LAB = {"hugetlb", "by-kernel"}
WORKLOAD = f"memory,size=6M,hot=1M,pattern=random,rest=2ms,page={mmap.PAGESIZE >> 10}K"


@functools.cache
def table():
    """What each backing can do. tests/unit/abilities_test.c holds the manual to the code."""
    text = (CHECKOUT / "docs/memory.md").read_text()
    head, _, *rows = (line.strip("| ").split(" | ") for line in
                      re.search(r"^\| It can \|.*?\n\n", text, re.M | re.S)[0].strip().split("\n"))
    return {row[0]: {verb for verb, cell in zip(head, row) if cell == "yes"} for row in rows}


def backings(case):
    """The rows that can be chosen for a set of values."""
    needs = {NEEDS[value] for value in case if value in NEEDS}
    roles = {NEEDS["map"], NEEDS["outside"]} - needs
    asked = case & set(FEATURES["backing"][1:])
    return [name for name, can in table().items()
            if needs <= can and not roles & can
            and (set(re.findall("memfd|hugetlb", name)) or {"anon"})
            <= (asked or {"anon", "memfd"})]


def pairs_in(values):
    return {frozenset(pair) for pair in itertools.combinations(values, 2)
            if FEATURE_OF[pair[0]] != FEATURE_OF[pair[1]]}


def in_order(case):
    return [value for value in FEATURE_OF if value in case]


def generate(features):
    """Few cases that between them hold every pair that can work. The lab's are filled first."""
    values = [value for feature in features for value in FEATURES[feature]]
    left = {pair for pair in pairs_in(values) if backings(pair)}
    while left:
        case = set(min(left, key=lambda pair: (not pair & IN_THE_LAB, in_order(pair))))
        for feature in features:
            if not case & set(FEATURES[feature]):
                case.add(max((value for value in FEATURES[feature] if backings(case | {value})),
                             key=lambda value: len(pairs_in([*case, value]) & left)))
        left -= pairs_in(case)
        yield frozenset(case)


def marks(case, in_a_lab):
    if {"anon", "by-page"} <= case:  # older kernels cannot, as test_aging.py shows
        return [pytest.mark.lab_latest, *in_a_lab]
    return [pytest.mark.lab, *in_a_lab] if case & IN_THE_LAB else []


def params(cases, *in_a_lab):
    return [pytest.param(case, id="-".join(in_order(case)), marks=marks(case, in_a_lab))
            for case in cases]


def flags(case):
    return [flag for value in in_order(case) for flag in FLAGS.get(value, [])]


def boot(vmm, case, *args):
    vm = vmm.run("--memory", "12M", "--cpus", 2, "--builtin", WORKLOAD, *args,
                 *(["--balloon"] if "balloon" in case else []))
    vm.expect("^ready ")
    return vm


def load_flags(vmm, case, folder):
    memory = ["--memory-file", folder / "memory"] if "outside" in case else []
    with boot(vmm, case) as origin:
        origin.control("snapshot", folder / "origin", *memory)
    if memory:
        return [folder / "origin", "--uffd-socket", page_handler(vmm, folder / "memory")[1]]
    return [folder / "origin", "--load", *case & set(FEATURES["load"])]


def check(vm, case):
    ask(vm, "v")
    if "balloon" in case:
        vm.expect("^balloon freed=")


def run_case(vmm, case, folder):
    with contextlib.ExitStack() as host:
        if "hugetlb" in case:
            host.enter_context(host_setting("/proc/sys/vm/nr_hugepages", "16", afterwards="0"))
        if "by-kernel" in case:
            host.enter_context(zram_swap(64))
        vm = (boot(vmm, case, *flags(case - {"exit"})) if "boot" in case
              else vmm.restore(*load_flags(vmm, case, folder), *flags(case)))
        ask(vm, "p")
        if "ageless" not in case:
            wait_until(lambda: vm.json("reclaim", "64M")["reclaimed_bytes"], what="reclaim")
        if "unsaved" not in case:
            live = "be saved live" in table()[backings(case)[0]]
            assert vm.json("snapshot", saved := folder / "base")["live"] == live
            for index in range(2 if "diff" in case else 0):
                ask(vm, "p")
                vm.control("snapshot", folder / str(index), "--diff", saved)
                saved = folder / str(index)
            with vmm.restore(saved) as clone:
                check(clone, case)
        for mode in case & set(FEATURES["move"][1:]):
            vm, _ = migrate(vm, mode=mode, receive=flags(case))
        check(vm, case)
        vm.close()


CASES = list(generate(list(FEATURES)))


@pytest.mark.outside
def test_no_pair_is_left_out():
    covered = set().union(*map(pairs_in, CASES))
    assert {pair for pair in pairs_in(FEATURE_OF) if backings(pair)} == covered
    assert all(map(backings, CASES))


@pytest.mark.threads("only")
@pytest.mark.parametrize("case", params(CASES, pytest.mark.slow))
def test_on_threads(vmm, tmp_path, case):
    run_case(vmm, case, tmp_path)


@pytest.mark.slow("lab")
@pytest.mark.parametrize("case", params(generate([name for name in FEATURES if name != "balloon"])))
def test_on_kvm(vmm, tmp_path, case):
    """The bare-metal guest has no balloon driver; test_soak.py has Linux's beside the rest."""
    run_case(vmm, case, tmp_path)


@pytest.mark.threads("only")
@pytest.mark.parametrize(
    "pair", sorted((pair for pair in pairs_in(FEATURE_OF) if not backings(pair)), key=in_order),
    ids=lambda pair: "-".join(in_order(pair)))
def test_the_rest_is_refused_before_anything_is_opened(vmm, pair):
    load = {"map": ["--load", "map"], "outside": ["--uffd-socket", "/nonexistent"]}
    done = vmm("restore", "/nonexistent", *flags(pair),
               *(flag for value in pair for flag in load.get(value, [])), check=False)
    name, verb = re.fullmatch(r"vmm: (.*) cannot (.*); .*\n", done.stderr).groups()
    assert done.returncode == 1 and verb not in table()[name]
    assert verb in {NEEDS.get(value) for value in pair}
    assert "backend" not in done.stderr or pair & set(FEATURES["backing"])
