"""Runs a script, and its workers, with emulated cards. It fails if any of its processes has a race.

python -m tests.emulated_gpu SCRIPT [ARGUMENT...]
python -m tests.emulated_gpu -m MODULE [ARGUMENT...]
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.emulated_gpu import BUILD, FAULTS
from tests.emulated_gpu.build import built


def environment(faults):
    folder = built()

    def in_front(name, path):
        return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))

    return {
        **os.environ,
        BUILD: str(folder),
        FAULTS: faults,
        "PYTHONPATH": in_front("PYTHONPATH", Path(__file__).parent / "site"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", folder),
        "ONEMESH_CACHE_DIR": str(
            folder / "kernels"
        ),  # what the emulator compiles is of no use to a real card
    }


def main(arguments):
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else 2
    with tempfile.NamedTemporaryFile("r") as faults:
        script = subprocess.Popen([sys.executable, *arguments], env=environment(faults.name))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to the script too.
        signal.signal(signal.SIGTERM, lambda *_: script.terminate())
        status, found = script.wait(), Counter(faults)
    for fault, count in found.most_common():
        print(f"emulated GPU, {count}×: {fault}", end="", file=sys.stderr)
    return (status if status >= 0 else 128 - status) or int(bool(found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
