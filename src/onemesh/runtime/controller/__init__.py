"""The runtime in the user's process. `api.py` holds its one `Pool` of workers: start with `pool.py`.

Commands leave through `stream.py`. Replies come in through each worker's `link.py`, and end up in `answers.py`.
The commands of a pipeline's micro-batches are put into their order by `interleaving.py`.

A lost worker is noticed in `link.py`: by `Link._watch_heartbeat` if the beats from `worker/supervisor.py` stop, and by
`Link._channel_ended` if a socket closes. One that only its peers cannot reach is noticed in `Pool._explain`. All three
call `Pool._mark_lost`, which tells the other workers and fails whatever waits for it with `WorkerLost`.
"""
