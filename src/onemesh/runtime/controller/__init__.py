"""The runtime in the user's process. `api.py` holds its one `Pool` of workers: start with `pool.py`.

Commands leave through `stream.py`: straight to local workers, and through the relays of `tree.py` to all others.
Replies end up in `answers.py`. `interleaving.py` puts the commands of a pipeline's micro-batches into their order.

A lost worker or relay is noticed in `protocol/connection.py`: by `Connection._watch_heartbeat` if its beats stop, and
by `Connection._channel_ended` if a socket closes. A relay watches its host's workers so, and reports to `tree.py`.
A worker that only its peers cannot reach is noticed in `Pool._explain`. All end in `Pool._mark_lost`, which tells
the other workers and fails whatever waits for it with `WorkerLost`.
"""
