"""Arguments and results that are nested in lists, tuples and dicts.

Ops pass through these, and torch's pytree, which is private, takes twice as long to flatten and four times to map.
"""

from collections.abc import Callable, Iterator
from typing import Any


def leaves(*arguments: object) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, dict | list | tuple):
            yield from leaves(*(argument.values() if isinstance(argument, dict) else argument))
        else:
            yield argument


def mapped(argument: Any, convert: Callable[[Any], object]) -> Any:
    """Arguments with `convert` applied to each leaf."""
    if type(argument) in (list, tuple):
        return type(argument)(mapped(item, convert) for item in argument)
    if type(argument) is dict:
        return {key: mapped(item, convert) for key, item in argument.items()}
    return convert(argument)
