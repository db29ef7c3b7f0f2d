"""The launcher for Ray. It reserves room, and runs `onemesh worker` there; Ray carries nothing after that."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
import socket
import subprocess
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from onemesh.errors import require
from onemesh.runtime.launchers.control_port import ControlPort
from onemesh.runtime.launchers.launcher import NewWorker
from onemesh.runtime.protocol import joining

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.util.placement_group import PlacementGroup

_REPORT_SECONDS = 3.0  # Ray's totals lag behind what has just been given back


class _Bundle(NamedTuple):
    """The room for one worker."""

    group: int
    place: int
    gpus: int


class RayLauncher:
    def __init__(self, address: str, cpus: int | None, timeout: float, join_timeout: float) -> None:
        self._ray = require("ray", "ray")
        self._cpus, self._join_timeout = cpus, join_timeout
        if address.startswith("ray://"):
            raise ValueError(
                f"{address} is an address for Ray Client, whose machine the workers cannot be sure to reach. Run the "
                'script on the cluster, as `ray job submit` does, with ray="auto".'
            )
        self._groups: list[PlacementGroup] = []
        self._tasks: dict[_Bundle, ObjectRef[str]] = {}
        self._connected = not self._ray.is_initialized()
        if self._connected:
            _probe(address)
            self._ray.init(address, logging_level=logging.WARNING)
        try:
            # It travels through Ray, so it is this job's own and never the user's ONEMESH_TOKEN.
            self._token = secrets.token_hex(32)
            self._port = ControlPort(self._ray.util.get_node_ip_address(), 0, self._token, timeout)
        except BaseException:
            self._disconnect()
            raise
        self.disown = self._port.disown

    def start(self, count: int, running: int, for_gpus: bool) -> list[NewWorker]:
        bundles, groups = self._vacated(len(self._tasks) - running)[:count], len(self._groups)
        tasks: list[ObjectRef[str]] = []
        try:
            bundles += self._reserve(count - len(bundles), for_gpus)
            tasks += map(self._run_in, bundles)
            new_workers = self._port.admit(count, self._join_timeout, lambda: self._require_running(tasks))
        except BaseException:
            for task in tasks:
                self._ray.cancel(task, force=True)
            self._port.send_away_waiting()
            while len(self._groups) > groups:
                self._ray.util.remove_placement_group(self._groups.pop())
            raise
        self._tasks |= zip(bundles, tasks)
        quotas = {node["NodeManagerAddress"]: node["Resources"].get("CPU") for node in self._ray.nodes()}
        for new in new_workers:
            new.quota = quotas.get(new.ip) or math.inf
        return new_workers

    def _vacated(self, lost: int) -> list[_Bundle]:
        """The room of lost workers. Where a host has gone, Ray finds its bundles another, if it has one."""
        bundles = []
        if lost > 0:
            ended = self._ray.wait([*self._tasks.values()], num_returns=lost, timeout=_REPORT_SECONDS)[0]
            for bundle, task in self._tasks.items():
                if task in ended and self._is_placed(bundle, task):
                    bundles.append(bundle)
        return bundles

    def _is_placed(self, bundle: _Bundle, ended: ObjectRef[str]) -> bool:
        with contextlib.suppress(self._ray.exceptions.RayError):
            return bool(self._ray.get(ended))
        return self._groups[bundle.group].wait(_REPORT_SECONDS)

    def _reserve(self, count: int, for_gpus: bool) -> list[_Bundle]:
        if not count:
            return []
        # A cluster that scales itself has no GPU until one is asked for.
        gpus = int(for_gpus or self._are_free("GPU", count))
        needs = {"CPU": self._cpus or 1, **({"GPU": 1} if gpus else {})}
        # GPUs talk fastest within a host; CPU workers gain from having a host's cores and memory alone.
        self._groups.append(self._ray.util.placement_group([needs] * count, "PACK" if gpus else "SPREAD"))
        if not self._groups[-1].wait(min(self._join_timeout, 1e6)):
            free = self._ray.available_resources()
            each = " and ".join(f"{number} {kind}" for kind, number in needs.items())
            raise ValueError(
                f"Ray found no room within {self._join_timeout:g} s for {count} workers with {each} each. Its "
                f"cluster has {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free."
            )
        return [_Bundle(len(self._groups) - 1, index, gpus) for index in range(count)]

    def _run_in(self, bundle: _Bundle) -> ObjectRef[str]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        there = PlacementGroupSchedulingStrategy(self._groups[bundle.group], bundle.place)
        needs = {"num_cpus": self._cpus or 1, "num_gpus": bundle.gpus}
        task = self._ray.remote(**needs, max_retries=0, max_calls=1, scheduling_strategy=there)(_run_worker)
        return task.remote(self._port.address, self._token, self._cpus, bool(bundle.gpus))

    def stop(self) -> None:
        self._port.close()
        # At exit Ray may have gone first, and its reservations with it. A call would start a new Ray.
        if self._ray.is_initialized():
            with contextlib.suppress(self._ray.exceptions.RayError):
                if self._tasks:
                    self._ray.wait([*self._tasks.values()], num_returns=len(self._tasks), timeout=1)
                for group in self._groups:
                    self._ray.util.remove_placement_group(group)
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connected:
            self._ray.shutdown()

    def _are_free(self, resource: str, count: int) -> bool:
        deadline = time.monotonic() + _REPORT_SECONDS
        while self._ray.available_resources().get(resource, 0) < count:
            if self._ray.cluster_resources().get(resource, 0) < count or time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def _require_running(self, tasks: list[ObjectRef[str]]) -> None:
        for ended in self._ray.wait(tasks, timeout=0)[0]:
            try:
                cause = self._ray.get(ended)
            except self._ray.exceptions.RayError as error:
                cause = str(error)
            raise RuntimeError(f"A worker that Ray started ended before it had joined: {cause}")


def _probe(address: str) -> None:
    """Ray itself keeps trying for many minutes."""
    if address not in ("auto", "local") and "://" not in address:
        try:
            socket.create_connection(joining.parse_address(address), 10).close()
        except OSError as error:
            raise ConnectionError(
                f"No Ray cluster answers at {address} ({error.strerror or error}): run `ray start --head` there."
            ) from None


def _run_worker(address: str, token: str, threads: int | None, has_gpu: bool) -> str:
    """The Ray task. The worker is a process of its own, free of Ray's threads. Returns how it ended."""
    environment = {**os.environ, "ONEMESH_TOKEN": token, "OMP_NUM_THREADS": str(threads)}
    if not threads:
        del environment["OMP_NUM_THREADS"]
    if not has_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "onemesh", "worker", address, "--wait", "10"]
    last = ""
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, errors="replace") as worker:
        for last in worker.stderr or ():
            print(last, end="", file=sys.stderr)
    return f"on {socket.gethostname()}, with status {worker.returncode}. {last.strip()}"
