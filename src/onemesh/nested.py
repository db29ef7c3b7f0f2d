"""Arguments and results that are nested in lists, tuples and dicts.

Ops pass through these, and torch's pytree, which is private, takes twice as long to flatten and four times to map.
"""

from collections.abc import Callable, Iterator
from typing import Any

_NESTS = frozenset((list, tuple, dict))


def leaves(*arguments: object) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, (dict, list, tuple)):
            yield from leaves(*(argument.values() if isinstance(argument, dict) else argument))
        else:
            yield argument


def mapped(argument: Any, convert: Callable[[Any], object]) -> Any:
    """Arguments with `convert` applied to each leaf."""
    kind = type(argument)
    if kind is list or kind is tuple:
        return kind([mapped(item, convert) if type(item) in _NESTS else convert(item) for item in argument])
    if kind is dict:
        return {key: mapped(item, convert) for key, item in argument.items()}
    return convert(argument)
