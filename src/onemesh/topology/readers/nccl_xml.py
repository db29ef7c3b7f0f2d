"""NCCL's and RCCL's topology XML: dumps, and the hint files that clouds ship."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import ErrorString

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from onemesh.errors import InputError
from onemesh.topology.machine import MAX_DEVICES, Device, Machine, combine
from onemesh.topology.model import Topology

SIGNATURE = re.compile(r"\A\s*<")

MAX_NESTING = 32
_NVSWITCH_CLASS = "0x068000"


def read(lines: list[str]) -> Topology:
    hosts: dict[str | None, list[Element]] = {}  # a dump from hosts joined by NVLink has them all
    for cpu in _parse(lines).findall("cpu"):
        hosts.setdefault(cpu.get("host_hash"), []).append(cpu)
    if not hosts:
        raise InputError("<system>: there is no <cpu>, so the file describes no host")
    return Topology(machine=combine([_machine(sockets) for sockets in reversed(hosts.values())]))


def _machine(sockets: list[Element]) -> Machine:
    gpus: list[tuple[Element, Device]] = []
    nics: list[Device] = []
    numa_nodes: set[int] = set()
    for cpu in sockets:
        numa = _number(cpu, "numaid")
        numa_nodes |= set() if numa is None else {numa}
        cpus = _cpus(cpu.get("affinity", ""))
        for element, bridges in _walk(cpu, ()):
            bus, kind = element.get("busid", "").lower(), element.get("class", "").lower()
            if element.find("gpu") is not None or kind.startswith(("0x03", "0x12")):
                gpus.append((element, Device(bus, numa, cpus, bridges)))
            elif element.tag == "nic" or element.find("nic") is not None or kind.startswith("0x02"):
                ports = list(element.iter("net"))
                megabits = sum(_number(port, "speed") or 0 for port in ports)
                name = ",".join(port.get("name", "") for port in ports) or bus or "nic"
                nics.append(Device(name, numa, cpus, bridges, megabits * 1e6 / 8 or None))
            if max(len(gpus), len(nics)) > MAX_DEVICES:
                raise InputError(f"the host has more GPUs or NICs than the limit of {MAX_DEVICES}")
    gpus.sort(key=lambda gpu: (_number(gpu[0].find("gpu"), "dev") or 0, gpu[1].name))
    devices = tuple(device for _, device in gpus)
    return Machine(devices or None, tuple(nics) or None, tuple(sorted(numa_nodes)), *_links(gpus))


def _parse(lines: list[str]) -> Element:
    skipped = next(number for number, line in enumerate(lines) if line.strip())
    try:
        root = fromstring("\n".join(lines).lstrip())
    except DefusedXmlException:
        raise InputError("<!DOCTYPE>: XML entities are not allowed") from None
    except ParseError as error:
        number = error.position[0] + skipped
        hint = ": is the file cut off?" if not any(lines[number:]) else ""
        raise InputError(f"line {number}: bad XML, {ErrorString(error.code)}{hint}") from None
    for element in root.iter():
        element.tag = element.tag.lower()
        element.attrib = {key.lower(): value.strip() for key, value in element.attrib.items()}
    if root.tag == "graphs":
        raise InputError("the root is <graphs>: this is an NCCL graph file, not a topology (<system>)")
    if root.tag != "system":
        raise InputError(f"the root is <{root.tag[:40]}>, but that of an NCCL topology is <system>")
    return root


def _walk(parent: Element, bridges: tuple[str, ...]) -> Iterator[tuple[Element, tuple[str, ...]]]:
    if len(bridges) > MAX_NESTING:
        raise InputError(f"<pci> is nested past the limit of {MAX_NESTING}")
    for element in parent:
        if element.tag == "pci" or (element.tag == "nic" and parent.tag == "cpu"):
            yield element, bridges
            yield from _walk(element, (*bridges, element.get("busid", "").lower()))


def _links(gpus: list[tuple[Element, Device]]) -> tuple[dict[tuple[int, int], int], dict[int, int]]:
    index = {device.name: i for i, (_, device) in enumerate(gpus)}
    directed: Counter[tuple[int, int]] = Counter()
    switched: Counter[int] = Counter()
    for gpu, (element, _) in enumerate(gpus):
        for link in [*element.iter("nvlink"), *element.iter("xgmi")]:
            target, count = index.get(link.get("target", "").lower(), gpu), _number(link, "count") or 1
            if link.get("tclass", "").lower() == _NVSWITCH_CLASS:
                switched[gpu] += count
            elif target != gpu:  # some cloud files point every link at its own GPU
                directed[gpu, target] += count
    return {(min(a, b), max(a, b)): max(n, directed[b, a]) for (a, b), n in directed.items()}, dict(switched)


def _number(element: Element | None, key: str) -> int | None:
    """A count or an id. Files write -1 or nothing where it is unknown."""
    if element is None or not (text := element.get(key)):
        return None
    if not re.fullmatch("-?[0-9]{1,12}", text):
        raise InputError(f"<{element.tag}>: {key}={text[:20]!r} is not a whole number")
    return int(text) if int(text) >= 0 else None


def _cpus(mask: str) -> tuple[int, ...]:
    digits = mask.replace(",", "")
    if not re.fullmatch("[0-9a-fA-F]{0,2500}", digits):
        raise InputError(f"<cpu>: affinity={mask[:20]!r} is not a mask of CPUs")
    return tuple(cpu for cpu, bit in enumerate(reversed(f"{int(digits or '0', 16):b}")) if bit == "1")
