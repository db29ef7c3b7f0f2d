"""Stencils on grids: `om.stencil`, `om.decompose` and `om.Monitor`. Start with `stencil.py`.

A call is traced into a `Scheme` (`trace.py`), sent to the workers (`stepping.py`) and run by `worker/loop.py`.
Halos are exchanged in `_Round.run` there, by the messages that `worker/halo_exchange.py` builds.
"""
