"""Tensors that have no values yet, and no pieces. They can be viewed and overwritten, and any other use raises."""

from typing import NoReturn

from onemesh.tensors.values import Spec, Value


class Unset(Value):
    """Every command names its operands by their handles, so none can be sent for such a value."""

    __slots__ = ("message",)

    def __init__(self, spec: Spec, message: str) -> None:
        self.spec, self.pool, self.mask, self.message = spec, spec.pool, spec.mask, message

    @property
    def handle(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(self.message)

    def __del__(self) -> None:
        pass
