"""Registers the "onemesh" backend. Every `import torch` runs this, through the `torch.backends` entry point.

It lies outside the package because `import onemesh` patches torch, which other programs have not asked for.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch.distributed as dist


def _create(options: Any, _: object) -> "dist.ProcessGroup":
    from onemesh.comm.backend.process_group import ProcessGroup

    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    return ProcessGroup(options.store, options.group_rank, ranks, options.timeout, options.group_id)


class _Plugins(dict[str, Any]):
    """torch's table of backends, with ours found but not listed.

    If torch lists any, it gives a group such as "cpu:gloo" no default backend.
    """

    def __init__(self, plugins: dict[str, Any]) -> None:
        super().__init__(plugins)
        self._ours = {"ONEMESH": self.pop("ONEMESH")}

    def __contains__(self, name: object) -> bool:
        return name in self._ours or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self._ours[name]


def register() -> None:
    """An error here would break `import torch` for programs that have no use for onemesh."""
    with suppress(Exception):
        import torch.distributed as dist

        if "onemesh" not in dist.Backend.backend_list:
            dist.Backend.register_backend("onemesh", _create, extended_api=True, devices=["cpu", "cuda"])
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
