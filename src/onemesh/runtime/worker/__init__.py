"""A worker process, which runs the controller's commands on its pieces. Start with `loop.py`, then `values.py`.

`fork_server.py` (this host) or `remote.py` (others) starts `process.py`, with a `supervisor.py` beside it.
"""
