"""`om.scan`: the first steps run as usual while their commands are watched, and workers repeat those for the rest.

1. `api.py` takes steps until two in a row give the same commands, and leave the `../surroundings.py` as they were.
2. `watching.py` keeps a step's commands, and `steps.py` ties them to the step's tensors and its autograd graph.
3. `bodies.py` drops the commands that need no repeating, and finds the buffers that can be used again.
4. `repeating.py` has the workers run the loop, forward and backward, in `../worker/loops.py`.
"""
