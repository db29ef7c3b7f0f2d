"""Turns the statements of one step into the body of a loop. It needs no process."""

from collections.abc import Callable, Collection, Sequence

from onemesh.compiler.tape import Uncapturable
from onemesh.compiler.worker.loops import Body, Statement
from onemesh.runtime.protocol.commands import Scalar

Root = Callable[[int], int]


def varying(
    statements: Sequence[Statement], root: Root, given: Collection[int], carried: Collection[int]
) -> list[Statement]:
    """Those that must be repeated. The others have run once, and their results are constants.

    Each step needs buffers of its own for what it writes to, and for what it has `carried` to the next.
    """
    written = {root(handle) for statement in statements for handle in statement.writes}
    if not written <= {*given, *(handle for statement in statements for handle in statement.outputs)}:
        raise Uncapturable("it writes to a tensor that is not in the carry")
    fresh, changing, kept = written.union(map(root, carried)), set(given), []
    for statement in statements:
        is_random = Scalar in map(type, statement.scalars)
        if is_random or not (changing.isdisjoint(statement.inputs) and fresh.isdisjoint(statement.outputs)):
            changing.update(statement.outputs)
            kept.append(statement)
    return kept


def body_of(
    statements: Sequence[Statement], root: Root, given: Sequence[int], owned: int, results: Sequence[int]
) -> Body:
    """The first `owned` of the handles that it is `given` may be overwritten."""
    needed, live = set(results), set(map(root, results))
    made = {handle for statement in statements for handle in statement.outputs}
    own, kept = made.union(given[:owned]), []
    for statement in reversed(statements):
        if needed.isdisjoint(statement.outputs) and live.isdisjoint(map(root, statement.writes)):
            continue
        inputs, roots = statement.inputs, list(map(root, statement.inputs))
        busy = live.union(map(root, statement.outputs))
        spare = [x in own and x not in busy and roots.count(x) == 1 and root(x) == x for x in inputs]
        frees = {x for x in (*inputs, *statement.outputs) if x not in needed and (x in made or x in given)}
        places = tuple(place for place, is_spare in enumerate(spare) if is_spare)
        kept.append(statement._replace(spare=places, frees=tuple(frees)))
        needed.update(inputs)
        live.update(roots)
    written = {root(handle) for statement in kept for handle in statement.writes}
    copied = [handle for handle in given[owned:] if handle in written]
    return Body(kept[::-1], given, copied, results, sorted(needed.difference(made, given)))
