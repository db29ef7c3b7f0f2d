"""Waiting for what other processes do."""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

import psutil

import onemesh as om
from onemesh.runtime.controller import api

ROOT = Path(__file__).parent.parent
WORKER = [sys.executable, "-m", "onemesh", "worker"]
# For what takes a moment on a quiet machine. It bounds a hang, and measures nothing.
PATIENCE = 120


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end(pids, seconds=PATIENCE):
    return eventually(lambda: not any(map(running, pids)), seconds)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(**more):
    return {**os.environ, **{name: str(value) for name, value in more.items()}}


@contextlib.contextmanager
def pool_set_aside():
    """Inside, the pool that all tests share is out of sight, so workers can be started, hurt and shut down."""
    shared, api._pool = api._pool, None
    try:
        yield
    finally:
        om.shutdown()
        api._pool = shared
