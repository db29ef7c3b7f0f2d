import logging

import pytest


@pytest.fixture(autouse=True)
def _no_trace_log(monkeypatch):
    """pytest listens to torch's structured trace, and writing that takes Dynamo longer than its own work."""
    log = logging.getLogger("torch.__trace")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "addHandler", lambda handler: None)
