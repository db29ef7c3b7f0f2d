"""Sends torch's process-wide settings to the workers, in order with the commands that they bear on.

torch has no hook for a change, so they are read before each command that may depend on them.
"""

from onemesh.controller.pool import Pool
from onemesh.protocol.commands import EVERY_WORKER, SETTINGS
from onemesh.torch_private import settings


def share_settings(pool: Pool) -> None:
    if settings.values() != pool.torch_settings:
        now = settings.read()
        pool.stream.emit((EVERY_WORKER, SETTINGS, now, settings.attention_backends()))
        pool.torch_settings = now.values
