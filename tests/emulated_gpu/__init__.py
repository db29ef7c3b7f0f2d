"""Eight emulated CUDA cards for the CPU build of torch: `python -m tests.emulated_gpu SCRIPT`.

Tensors are real `cuda:N` tensors whose memory is the host's. Each op checks CUDA's rules and then runs the CPU's
kernel. Streams are vector clocks, so a missing wait is found even though nothing runs at the same time.

Start with `__main__.py`, which builds `native/` and starts the script, and `install.py`, which every Python process
of the script runs once it has imported torch. The emulator cannot show CUDA's numerics, Triton, or timing.
"""

import os

CARDS = 8
# The folder with the built library, and the file in which faults are noted. Both are set only under the emulator.
BUILD, FAULTS = "EMULATED_GPU_BUILD", "EMULATED_GPU_FAULTS"


def is_active():
    return BUILD in os.environ
