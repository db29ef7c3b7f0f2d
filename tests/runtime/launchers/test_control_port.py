"""Workers that join over loopback, and everything else that may knock at the control port."""

import contextlib
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import threading

import psutil
import pytest

import onemesh as om
from onemesh.cli.main import main
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.launchers.control_port import ControlPort
from onemesh.runtime.protocol import joining
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.secure import SecureSocket, context_for
from tests.processes import PATIENCE, WORKER, all_end, environment, eventually, free_port, pool_set_aside

TOKEN = "a token that only this test knows"
ROWS = [om.Shard(0)]


class Job:
    def __init__(self):
        self.place = "127.0.0.1", free_port()
        self.address = joining.format_address(*self.place)
        self.started = []

    def worker(self, host, command=WORKER, **variables):
        variables = environment(**{"ONEMESH_TOKEN": TOKEN, "ONEMESH_HOST": host, **variables})
        arguments = [*command, self.address, "--wait", str(PATIENCE)]
        self.started.append(subprocess.Popen(arguments, env=variables, stderr=subprocess.PIPE, text=True))
        return self.started[-1]

    def connect(self):
        return socket.create_connection(self.place, PATIENCE)


@contextlib.contextmanager
def new_job():
    job = Job()
    with pool_set_aside(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEMESH_TOKEN", TOKEN)
        try:
            yield job
        finally:
            for worker in job.started:
                with worker:
                    worker.kill()


def ending(worker):
    errors = worker.communicate(timeout=PATIENCE)[1]
    return worker.returncode, errors


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


@pytest.fixture(scope="class")
def job(tmp_path_factory):
    (topology := tmp_path_factory.mktemp("racks") / "topology.conf").write_text("SwitchName=r2 Nodes=n2\n")
    with new_job() as job:
        job.worker("n10", RACK_ID="r1")
        job.worker("n2")
        job.worker("n1", SLURM_TOPOLOGY_ADDR="top.r1.n1", SLURM_TOPOLOGY_ADDR_PATTERN="switch.switch.node")
        om.init(listen=job.address, num_workers=3, topology=topology, timeout=10, join_timeout=PATIENCE)
        job.x = om.arange(1 << 20, device_mesh=om.init_device_mesh("cpu", (3,)), placements=ROWS)
        yield job


class TestRunningJob:
    @pytest.fixture(autouse=True)
    def _undisturbed(self, job):
        yield
        if om.workers():
            assert job.x.sum().item() == (1 << 19) * ((1 << 20) - 1)

    def test_workers_are_ordered_by_rack_and_are_the_processes_that_were_started(self, job):
        assert [(w.host, w.rack) for w in om.workers()] == [("n2", "r2"), ("n1", "r1"), ("n10", "r1")]
        assert {w.pid for w in om.workers()} == {worker.pid for worker in job.started}
        assert not any(TOKEN in " ".join(psutil.Process(w.pid).cmdline()) for w in om.workers())

    def test_large_tensors_pass_both_ways(self, job):
        whole = job.x.to_torch()
        assert om.distribute_tensor(whole, job.x.device_mesh, ROWS).to_torch().equal(whole)

    def test_a_wrong_token_is_refused(self, job):
        status, errors = ending(job.worker("n4", ONEMESH_TOKEN="another"))
        assert (status, errors.count("\n")) == (2, 1)
        assert "ONEMESH_TOKEN is not the token" in errors and "another" not in errors

    @pytest.mark.parametrize("certificate", [True, False])
    def test_a_client_that_trusts_anyone_is_refused_too(self, job, certificate):
        context = context_for("worker", "another") if certificate else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with job.connect() as raw, pytest.raises((ssl.SSLError, ConnectionError)):
            secure = SecureSocket(raw, context, PATIENCE)
            joining.send_note(secure, versions=joining.versions(), host="n4", key="k", role="commands")
            joining.receive_note(secure)

    @pytest.mark.parametrize(
        "junk",
        [random.Random(0).randbytes(4096), b"\x16\x03\x03\xff\xff" + bytes(8 << 20)],
        ids=["random", "oversized"],
    )
    def test_junk_is_refused(self, job, junk):
        with job.connect() as raw:
            with contextlib.suppress(ConnectionError):
                raw.sendall(junk)
            assert is_closed(raw)

    @pytest.mark.parametrize("note", [b"\xff\xff\xff\xff", b"\0\0\0\2[]", b"\0\0\0\2{}", b"\0\0\0\2\x80\x05"])
    def test_a_bad_greeting_is_refused_even_with_the_token(self, job, note):
        with job.connect() as raw:
            SecureSocket(raw, context_for("worker", TOKEN), PATIENCE).sendall(note)
            assert is_closed(raw)

    @pytest.mark.parametrize("name", ["onemesh", "torch", "Python"])
    def test_another_version_is_refused_by_name(self, job, name, capsys, monkeypatch):
        versions = joining.versions()
        monkeypatch.setattr(joining, "versions", lambda: {**versions, name: "0.0"})
        assert main(["worker", job.address]) == 2
        assert f"it has {name} 0.0, but the controller has {name} {versions[name]}" in capsys.readouterr().err

    def test_a_late_worker_joins_past_silent_connections_and_a_larger_mesh_takes_it(self, job):
        with pytest.raises(ValueError, match=f"onemesh worker {job.address}"):
            om.init_device_mesh("cpu", (4,))
        with contextlib.ExitStack() as silent:
            for _ in range(20):
                silent.enter_context(job.connect())
            job.worker("n3", RACK_ID="r2")
            assert eventually(current_pool().launcher._port.present)
        mesh = om.init_device_mesh("cpu", (2, 2))
        assert mesh.worker_ids == [[0, 3], [1, 2]]
        assert job.x.redistribute(mesh, ROWS * 2).max().item() == (1 << 20) - 1

    def test_at_the_end_workers_leave_quietly_and_a_frozen_one_is_ended(self, job):
        frozen, *others = [worker for worker in job.started if worker.poll() is None]
        supervisors = [
            child.pid for worker in (frozen, *others) for child in psutil.Process(worker.pid).children()
        ]
        os.kill(frozen.pid, signal.SIGSTOP)
        # On a busy machine its other threads run on for a while, long enough to begin leaving.
        assert eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
        om.shutdown()
        assert {ending(worker) for worker in others} == {(0, "")}
        assert ending(frozen)[0] == -signal.SIGKILL
        assert supervisors and all_end(supervisors)


def test_a_wait_for_missing_workers_says_who_joined_and_who_was_refused():
    with new_job() as job:
        old = [
            sys.executable,
            "-c",
            "import onemesh; onemesh.__version__ = '0.0'; import onemesh.__main__",
            "worker",
        ]
        with pytest.raises(TimeoutError, match=f"0 of 2 workers joined at {job.address}"):
            om.init(listen=job.address, num_workers=2, join_timeout=0.1)
        assert om.workers() == []
        with contextlib.closing(ControlPort(*job.place, TOKEN, timeout=10)) as port:
            refused = job.worker("n2", ONEMESH_TOKEN="another"), job.worker("n3", old)
            job.worker("n1")
            assert [ending(worker)[0] for worker in refused] == [2, 2]
            assert eventually(port.present)
            with pytest.raises(TimeoutError) as error:
                port.admit(3, timeout=0.1)
        for words in ("1 of 3 workers joined", ": n1.", "ONEMESH_TOKEN", "on n3: it has onemesh 0.0"):
            assert words in str(error.value)
        assert all_end([worker.pid for worker in job.started])


def test_there_is_no_listening_and_no_joining_without_a_token(capsys):
    with new_job() as job:
        os.environ["ONEMESH_TOKEN"] = " "
        with pytest.raises(ValueError, match="ONEMESH_TOKEN is not set"):
            om.init(listen=job.address, num_workers=1)
        with pytest.raises(ConnectionRefusedError):
            job.connect()
        assert main(["worker", job.address]) == 2
        assert "ONEMESH_TOKEN is not set" in capsys.readouterr().err


@pytest.mark.parametrize("address", ["node1", "node1:", ":80", "node1:99999", "tcp://node1:80"])
def test_a_bad_address_is_named(address, capsys):
    assert main(["worker", address]) == 2
    assert (
        capsys.readouterr().err
        == f"onemesh worker: {address!r} is not an address: give host:port, such as node1:29600.\n"
    )


def test_a_missing_controller_or_ray_cluster_and_a_taken_port_are_named(capsys):
    with new_job() as job:
        assert main(["worker", job.address, "--wait", "0"]) == 2
        assert f"no controller answers at {job.address}" in capsys.readouterr().err
        with socket.create_server(job.place), pytest.raises(OSError, match=f"Cannot listen on {job.address}"):
            om.init(listen=job.address, num_workers=1)
        with pytest.raises(ConnectionError, match=f"No Ray cluster answers at {job.address}"):
            om.init(ray=job.address)


def test_the_wire_shows_nothing_and_a_changed_byte_ends_the_channel():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        raws, ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]], {}

    def shake(role, raw):
        ends[role] = Channel(SecureSocket(raw, context_for(role, TOKEN), PATIENCE))

    (thread := threading.Thread(target=shake, args=("worker", raws[0]))).start()
    shake("controller", raws[1])
    thread.join()
    ends["controller"].send("plain words")
    assert b"plain words" not in raws[0].recv(1 << 16, socket.MSG_PEEK)
    assert ends["worker"].receive() == "plain words"

    ends["controller"].send("plain words")
    sealed = bytearray(raws[0].recv(1 << 16))
    sealed[-20] ^= 1
    raws[1].sendall(sealed)
    with pytest.raises(ConnectionError, match=r"(?i)bad.record.mac"):
        ends["worker"].receive()
