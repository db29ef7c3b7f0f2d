"""Whole training steps: the backward pass, clipping and the optimizer, in the graph of the forward pass.

1. `markers.py` has the functions that stand for these in Dynamo's graph, and says which calls may become one.
2. `step.py` runs a graph with markers, from one recording where it can. `stand_ins.py` has what they do in it.
3. `calls.py` is for every compiled call. It sends as one command whatever the call gives, graphs or not.
"""
