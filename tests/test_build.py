import os
import subprocess
import sys
from pathlib import Path


def test_a_build_with_no_compiler_names_it_and_the_remedy(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    environment = os.environ | {"CC": "no-such-compiler"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode and "'no-such-compiler' was not found: install gcc" in done.stderr
