"""The rules that keep the source tree readable."""

import graphlib
import re
import subprocess
from pathlib import Path

import pytest

from harness import CHECKOUT, build_dir

pytestmark = pytest.mark.outside

# A folder may include its own headers and those of any later row, but not its neighbours'.
LIBRARY = [
    ["vmm/lib"],
    ["vmm/migrate", "vmm/snapshot", "vmm/aging", "vmm/stress"],
    ["vmm/machine"],
    ["devices", "arch"],
    ["vmm/core"],
    ["uffd"],
    ["vmm/base"],
    ["vmm/common"],
    ["guest"],
    ["vmm/include"],
]
PROGRAM = [["vmm/cli"], ["vmm/api"], ["vmm/common"], ["vmm/include"]]
STORE = [["vmm/store"], ["vmm/base"], ["vmm/common"], ["vmm/include"]]
ARCHITECTURE_MACRO = re.compile(r"\b__(x86_64|amd64|i386|aarch64|arm|ARM_\w+|SSE\w*|AVX\w*)(__)?\b")


def sources():
    return [path.relative_to(CHECKOUT) for top in ("vmm", "devices", "arch", "uffd", "guest")
            for path in sorted((CHECKOUT / top).rglob("*.[chS]"))]


def may_include(source, header):
    # The headers in guest/ are leaves, but the C files beside them are part of the library.
    if source.match("guest/*.c") and header.is_relative_to("vmm/base"):
        return True
    for rows in (LIBRARY, PROGRAM, [["vmm/jailer"]], STORE):
        for depth, row in enumerate(rows):
            for folder in row:
                if source.is_relative_to(folder):
                    below = [name for later in rows[depth + 1:] for name in later]
                    return any(header.is_relative_to(name) for name in (folder, *below))
    return False


def included_by(source):
    text = (CHECKOUT / source).read_text()
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        for folder in (source.parent, ".", "vmm/include"):
            if (path := CHECKOUT / folder / name).is_file():
                yield path.resolve().relative_to(CHECKOUT)
                break


@pytest.mark.parametrize("source, header, allowed", [
    ("vmm/core/vm.c", "uffd/pager.h", True),
    ("uffd/pager.c", "vmm/core/vm.h", False),
    ("devices/uart.c", "arch/x86/layout.h", False),
    ("vmm/cli/main.c", "vmm/base/error.h", False),
    ("vmm/unlisted/new.c", "vmm/base/error.h", False),
])
def test_the_rule_itself(source, header, allowed):
    assert may_include(Path(source), Path(header)) == allowed


def test_includes_point_one_way():
    includes = [(source, header) for source in sources() for header in included_by(source)]
    assert includes
    wrong = [f"{source} includes {header}" for source, header in includes
             if not may_include(source, header)]
    assert not wrong, "\n".join(wrong)


def test_only_its_own_folder_sees_inside_a_part():
    assert not [f"{source} includes {header}" for source in sources()
                for header in included_by(source)
                if header.name in ("internal.h", "backing.h") and header.parent != source.parent]


def symbols(pattern, *options):
    """Of each of the library's objects whose name fits."""
    objects = sorted((build_dir() / "vmm/libvmm-internals.a.p").glob(pattern))
    built = subprocess.check_output(["ar", "t", build_dir() / "vmm/libvmm-internals.a"], text=True)
    assert objects
    return {path.name: set(subprocess.check_output(["nm", "-j", *options, path], text=True).split())
            for path in objects if path.name in built}


def test_the_pagers_files_are_layers():
    defined, used = (symbols(".._uffd_*.o", *options)
                     for options in (["-g", "--defined-only"], ["-u"]))
    # A backing may read its own row in the table that lists it.
    calls = {name: [other for other in defined if (used[name] - {"backing_kinds"}) & defined[other]]
             for name in used}
    assert len(list(graphlib.TopologicalSorter(calls).static_order())) > 15


def test_the_library_opens_files_in_one_place():
    opens = {"open", "open64", "openat", "openat64", "fopen", "fopen64", "__open_2", "__open64_2"}
    assert {name for name, used in symbols("*.o", "-u").items() if used & opens} == {
        "base_host.c.o", "common_unix_socket.c.o"}  # that one only locks a socket's folder


def test_architecture_conditionals_stay_in_arch_and_guest():
    wrong = [str(source) for source in sources() if source.parts[0] not in ("arch", "guest")
             and ARCHITECTURE_MACRO.search((CHECKOUT / source).read_text())]
    assert not wrong, "\n".join(wrong)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)}


def test_links_in_the_manual_resolve():
    pages = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]
    assert pages
    broken = []
    for page in pages:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`.*?`", "", prose(page))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and target.suffix == ".md"
                                       and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(CHECKOUT)}: {link}")
    assert not broken, "\n".join(broken)
