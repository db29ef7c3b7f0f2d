"""Stencils on grids: `om.stencil`, `om.decompose` and `om.Monitor`. Start with `stencil.py`.

A call is traced into a `Scheme` (`trace.py`), sent to the workers (`stepping.py`) and run by `worker/kernel.py`.
`worker/loop.py` takes many steps and `worker/single_step.py` one, with the messages of `worker/halo_exchange.py`.
"""
