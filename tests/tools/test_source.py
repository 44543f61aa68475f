"""What the compiler and the linters cannot see, as they read one file at a time."""

import collections
import re

from support.paths import ROOT

FOLDERS = ["base", "cli", "config", "ipc", "kernels", "supervisor", "tests", "tools", "worker"]
NEVER_LINKED_BESIDE_ITS_TWIN = ROOT / "tests/supervisor/service/virtual_loop.cpp"  # it replaces async/loop.cpp
TYPE = re.compile(r"(?:struct|class|union|enum class|enum) (?:\[\[\w+\]\] |alignas\(\w+\) )?([\w:]+)\b(?!;| : \w+;)")


def types_with_linkage(path):
    namespaces = []
    for line in path.read_text().splitlines():
        if opened := re.match(r"namespace ?([\w:]*) ?\{$", line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif "" not in namespaces and (defined := TYPE.match(line)):
            yield "::".join([*namespaces, defined[1]])


def test_no_two_types_have_one_name():
    """The linker would silently use the code of one for both."""
    homes = collections.defaultdict(set)
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".h", ".cpp", ".cuh", ".cu") and path != NEVER_LINKED_BESIDE_ITS_TWIN:
                for name in types_with_linkage(path):
                    homes[name].add(str(path.relative_to(ROOT)))
    assert homes["stoker::Error"] == {"base/error.h"}
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
