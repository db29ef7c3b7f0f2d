"""Lets a script that was written for one GPU run on a "cuda" mesh, although our tensors say `cpu`.

Nothing here takes effect until the process makes its first such mesh, which calls `adapt`. Start with `autocast.py`.
"""

import functools

from onemesh.one_gpu import autocast, gradients, trainers
from onemesh.one_gpu.residence import on_gpus
from onemesh.torch_compat import foreach


@functools.cache
def adapt() -> None:
    autocast.adapt()
    gradients.adapt()
    foreach.prefer_in_optimizers(lambda parameters: all(map(on_gpus, parameters)))
    trainers.adapt()
