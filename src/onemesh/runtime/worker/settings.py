"""Keeps a worker's process-wide torch settings equal to the controller's."""

import contextlib
from collections.abc import Iterator

from onemesh.torch_compat import settings as torch_settings
from onemesh.torch_compat.settings import Settings


class _Followed:
    def __init__(self) -> None:
        self._current = torch_settings.read()
        self.key = repr(self._current)  # for what is compiled under them
        self.attention_backends = torch_settings.attention_backends()

    def follow(self, new: Settings, attention_backends: tuple[int, ...]) -> None:
        torch_settings.change(self._current, new)
        self._current, self.key, self.attention_backends = new, repr(new), attention_backends

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """What a user's function sets on a worker ends with the function."""
        before = torch_settings.read()
        try:
            yield
        finally:
            if torch_settings.values() != before.values:
                torch_settings.change(torch_settings.read(), before)


settings = _Followed()
