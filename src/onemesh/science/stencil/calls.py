"""The ways to call a stencil that Dynamo may trace into. Each puts one call into its graph."""

from typing import Any

import torch

from onemesh.compiler import opaque


class Calls(opaque.Opaque):
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._called(args, kwargs, (1, None, None))

    def iterate(
        self,
        /,
        *args: object,
        steps: int,
        halo_depth: int | None = None,
        steps_per_pass: int | None = None,
        **kwargs: object,
    ) -> Any:
        """Take `steps` steps, in which the results feed the first fields.

        `halo_depth` is the steps between two exchanges, and `steps_per_pass` those in one pass over memory.
        They are chosen if None, and never change a value.
        """
        return self._called(args, kwargs, (steps, halo_depth, steps_per_pass))

    def _called(self, args: tuple[object, ...], kwargs: dict[str, object], options: object) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return opaque.call(self._graph_key, options, *args, **kwargs)
        return self._run(args, kwargs, options, False)
