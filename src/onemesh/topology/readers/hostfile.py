"""Host files of Open MPI (host slots=N), MPICH (host:N), PBS (a line a slot) and Grid Engine."""

import re

from onemesh.errors import InputError
from onemesh.text_files import at
from onemesh.topology.model import Host, Topology
from onemesh.topology.readers.hostlist import Expander

_LINE = re.compile(
    r"(?:[\w.-]++@)?(?P<name>\w(?:[\w.-]|\[[-0-9, ]*+\]?|,(?=\w))*+)"
    r"(?: ?: ?(?P<colon>[0-9]{1,6})(?::[\w.-]+)?| (?P<column>[0-9]{1,6})(?: \S+@\S+ \S+)?)?"
    r"(?P<options>(?: [\w-]++ ?= ?[^\s=]++)*+)"
)


def read(lines: list[str]) -> Topology:
    expand = Expander()
    slots: dict[str, int] = {}
    stated = False
    for number, line in enumerate(lines, 1):
        if not (line := " ".join(line.partition("#")[0].split())):
            continue
        with at(number):
            if not (found := _LINE.fullmatch(line)):
                what = "a host with its slots" if slots else "the start of a topology or host file"
                raise InputError(f"{line[:40]!r} is not {what}")
            options = dict(re.findall(r"(\S+?) ?= ?(\S+)", found["options"].lower()))
            count = options.get("slots") or options.get("cpu") or found["colon"] or found["column"]
            if count and not re.fullmatch("[0-9]{1,6}", count):
                raise InputError(f"{count[:20]!r} is not a number of slots")
            for name in expand(found["name"]):
                stated = stated or bool(count) or name in slots
                slots[name] = slots.get(name, 0) + int(count or 1)
    return Topology({name: Host(slots=count if stated else None) for name, count in slots.items()})
