"""Workers read and write a checkpoint's files themselves, so all must see the same ones."""

from collections.abc import Sequence

from onemesh.checkpoint import piece_files
from onemesh.checkpoint.piece_files import Fingerprint
from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import PerRank
from onemesh.tensors import spmd


def look(mesh: DeviceMesh, visible: Sequence[str], checked: Sequence[str] = ()) -> dict[str, Fingerprint]:
    """Make sure that every worker sees the paths `visible`. They share the work of reading `checked`."""
    shares = [checked[rank :: mesh.size] for rank in range(mesh.size)]
    replies = spmd.collect(piece_files.look_task, mesh, visible, PerRank(shares)).result()
    for worker, (sees, _) in zip(mesh.workers, replies):
        if not sees:
            raise unshared(f"Worker {worker} on {current_pool().host(worker)}", visible[0])
    return {path: mark for share, (_, marks) in zip(shares, replies) for path, mark in zip(share, marks)}


def unshared(who: str, path: str) -> InputError:
    return InputError(
        f"{who} cannot see {path}: a checkpoint needs a shared file system, at one path on all hosts."
    )
