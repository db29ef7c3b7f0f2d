"""A host's relay, which hands the controller's batches to the host's workers and folds their answers into one.

Start with `relay.py`. `starting.py` is how a worker finds its host's relay, or starts it. The controller's side is
`controller/tree.py`, and the messages are in `protocol/relaying.py`.
"""
