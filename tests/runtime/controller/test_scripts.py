"""Whole programs, each a controller of its own: how they start, and what is left when they end."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pexpect
import psutil
import pytest

from tests.processes import PATIENCE, all_end, environment, eventually

# A test run that was started in the background ignores SIGINT, and its children would too.
HEEDS_CTRL_C = ["env", "--default-signal=INT"]
SCRIPT = """\
import onemesh as om
mesh = om.init_device_mesh("cpu", (4,), mesh_dim_names=["dp"])
x = om.randn(256, 128, device_mesh=mesh, placements=[om.Shard(0)])
y = om.randn(256, 128, device_mesh=mesh, placements=[om.Shard(0)])
print(x + y)
"""
# Every worker is deep in an op that holds the GIL, and a forked child of the controller outlives it.
STUCK = """\
import ctypes, os, time
def stuck(piece):
    om.communicator().barrier()
    print("stuck")
    ctypes.PyDLL(None).sleep(1000)
om.local_map(stuck, None)(x)
"""
LINGERING_CHILD = """\
import os, sys
if not (child := os.fork()):
    sys.stdin.read()
    os._exit(0)
print("child", child)
"""


def start(*arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        [*HEEDS_CTRL_C, sys.executable, "-u", *arguments], text=True, start_new_session=True, **pipes
    )


def read_until(process, word, times=1):
    text = ""
    while text.count(word) < times:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        text += line
    return text


def descendants(pid):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


def test_the_script_runs_as_a_file_and_ends_without_a_word(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT + "print(*[w.pid for w in om.workers()])")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("tensor([[") and "Shard(0)" in done.stdout
    pids = set(map(int, done.stdout.splitlines()[-1].split()))
    assert len(pids) == 4 and not any(map(psutil.pid_exists, pids))


def test_ctrl_c_ends_a_script_whose_workers_are_busy():
    with start("-c", SCRIPT + STUCK) as process:
        assert read_until(process, "stuck", 4).startswith("tensor([[")
        pids = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == -signal.SIGINT
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_controller_that_ends_while_its_workers_start_leaves_none(number):
    with start("-c", SCRIPT + STUCK) as process:
        pids = eventually(lambda: descendants(process.pid))
        process.send_signal(number)
        process.communicate(timeout=PATIENCE)  # The pipes close only once all who hold them have ended.
    assert process.returncode != 0 and all_end(pids)


def test_a_killed_controller_leaves_no_process_and_no_shared_memory():
    with start("-c", SCRIPT + LINGERING_CHILD + STUCK) as process:
        child = int(read_until(process, "stuck", 4).partition("child")[2].split()[0])
        pids = descendants(process.pid) - {child}
        maps = [line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
        os.kill(max(pids), signal.SIGSTOP)
        process.kill()
        assert len(pids) == 5 and all_end(pids)
    # Memory with no name ends with its last user.
    shared = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared and all(line.endswith("(deleted)") for line in shared)


def test_in_ipython_ctrl_c_returns_to_the_prompt(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    variables = environment(IPYTHONDIR=tmp_path)
    with pexpect.spawn(
        HEEDS_CTRL_C[0],
        [*HEEDS_CTRL_C[1:], sys.executable, *arguments],
        env=variables,
        encoding="utf-8",
        timeout=PATIENCE,
    ) as shell:

        def enter(line):
            shell.sendline(line)
            shell.expect(r"In \[\d+\]: ")
            return shell.before

        shell.expect(r"In \[1\]: ")
        assert "tensor([[" in [enter(line) for line in SCRIPT.splitlines()][-1]
        enter("import time; ones = om.ones(8, device_mesh=mesh, placements=[om.Shard(0)])")
        for busy in (
            "om.local_map(lambda p: print(6 * 7) or time.sleep(1), None)(x)",
            "print(6 * 7); sum(ones * 2 for _ in range(10**9))",
        ):
            shell.sendline(busy)
            shell.expect("42")
            shell.sendintr()
            shell.expect(r"(?s)KeyboardInterrupt.*In \[\d+\]: ")
            assert "8.0" in enter("ones.sum().item()")
        pids = descendants(shell.pid)
        shell.sendline("exit")
        shell.expect(pexpect.EOF)
    assert all_end(pids)
