"""YAML read as nodes, so that each value is the text written (007 stays 007) and knows its line."""

from collections.abc import Callable, Collection
from typing import TypeVar

import yaml

from onemesh.errors import InputError
from onemesh.text_files import at

T = TypeVar("T")
MAX_NESTING = 16


def parse(lines: list[str]) -> yaml.Node:
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    text = "\n".join(lines).expandtabs(8)
    try:
        depth = 0
        for event in yaml.parse(text, loader):  # the composer recurses, so measure the depth first
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING and event.start_mark:
                raise InputError(f"line {event.start_mark.line + 1}: nested past the limit of {MAX_NESTING}")
        root = yaml.compose(text, loader)
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if any(line.startswith("\t") for line in lines) else ""
        raise InputError(f"{place}bad YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"bad YAML: {str(error).splitlines()[0]}") from None
    if root is None:
        raise InputError("the YAML document is empty")
    return root


def line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def mapping(
    node: yaml.Node, required: Collection[str], known: Collection[str] | None
) -> dict[str, yaml.Node]:
    """The values by key in lower case. With `known`, any other key that is not required is refused."""
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"line {line(node)}: expected keys and values: is the file cut off?")
    values: dict[str, yaml.Node] = {}
    for key_node, value in node.value:
        key = scalar(key_node, str.lower)
        if key in values:
            raise InputError(f"line {line(key_node)}: {key[:40]!r} is given twice")
        if known is not None and key not in known and key not in required:
            keys = ", ".join([*required, *known])
            raise InputError(f"line {line(key_node)}: {key[:40]!r} is not a key here; the keys are {keys}")
        values[key] = value
    for key in required:
        if key not in values:
            raise InputError(f"line {line(node)}: {key!r} is missing: is the file cut off?")
    return values


def sequence(node: yaml.Node) -> list[yaml.Node]:
    if not isinstance(node, yaml.SequenceNode):
        raise InputError(f"line {line(node)}: expected a list: is the file cut off?")
    return node.value


def scalar(node: yaml.Node, convert: Callable[[str], T]) -> T:
    with at(line(node)):
        if not isinstance(node, yaml.ScalarNode):
            raise InputError("expected one value")
        return convert(node.value)


def name(node: yaml.Node) -> str:
    text = scalar(node, str.strip)
    if not text or not text.isprintable():
        raise InputError(f"line {line(node)}: {text[:40]!r} is not a name")
    return text


def names(node: yaml.Node | None, expand: Callable[[str], list[str]]) -> list[str]:
    """The names in a host list, or in a list of them."""
    items = [] if node is None else node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [name for item in items for name in scalar(item, expand)]
