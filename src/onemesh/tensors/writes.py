"""Carries a write through a view over to its storage, and from there to every other view."""

from collections.abc import Sequence

from onemesh.controller.sites import user_site
from onemesh.protocol.commands import RUN, TAINT, Input, Step
from onemesh.tensors.storage import Node, Storage, View, settle
from onemesh.tensors.transfers import move
from onemesh.tensors.values import Program, Value, remember
from onemesh.worker.kernels import basic


def prepare(nodes: Sequence[Node]) -> bool:
    """Before a write: reduce what is pending under views. Says whether that changed any layout."""
    pending = [node for node in nodes if type(node) is View and node.storage.value.spec.layout.partial]
    if pending:
        settle(pending, [None] * len(pending))
    return bool(pending)


def finish(nodes: Sequence[Node]) -> None:
    """After a write to these nodes' current pieces."""
    for node in nodes:
        while isinstance(node, View):
            assert node.value is not None
            parent = node.parent.current()
            base = node.moved or parent
            if node.may_copy:
                _run(basic.restore, base, node.value)
            elif base is not node.value:
                base.pool.stream.emit((base.mask, TAINT, node.value.handle, base.handle))
            if node.moved:
                overwrite(parent, node.moved)
            node = node.parent
    for node in nodes:
        (node if type(node) is Storage else node.storage).drop_views()


def overwrite(target: Value, source: Value) -> None:
    layout = target.spec.layout
    _run("aten.copy_.default", target, source if source.spec.layout.holds(layout) else move(source, layout))


def _run(function: object, target: Value, source: Value) -> None:
    pool, mesh = target.pool, target.spec.layout.mesh
    program = pool.plans.get((function, mesh))
    if program is None:
        step = Step("a write through a view", function, (Input(0), Input(1)), {}, (), (0,), mesh.device_type)  # type: ignore[arg-type]
        program = remember(pool, (function, mesh), Program(pool, dict.fromkeys(mesh.workers, step)))
    pool.stream.emit((program.mask, RUN, program.handle, [target.handle, source.handle], (), (), user_site()))
