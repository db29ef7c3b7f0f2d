"""Lets a script that was written for one GPU run on a "cuda" mesh, although our tensors say `cpu`.

Nothing here takes effect until the process makes its first such mesh, which calls `adapt`. Start with `autocast.py`.
"""

import functools

from onemesh.one_gpu import autocast, gradients, optimizers, trainers


@functools.cache
def adapt() -> None:
    autocast.adapt()
    gradients.adapt()
    optimizers.adapt()
    trainers.adapt()
