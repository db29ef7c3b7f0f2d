"""Sends torch's process-wide settings to the workers, in order with the commands that they bear on.

torch has no hook for a change, so they are read before each command that may depend on them.
"""

from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import EVERY_WORKER, ApplySettings
from onemesh.torch_compat import settings


def share_settings(pool: Pool) -> None:
    if settings.values() != pool.torch_settings:
        now = settings.read()
        pool.stream.emit(ApplySettings(EVERY_WORKER, now, settings.attention_backends()))
        pool.torch_settings = now.values
