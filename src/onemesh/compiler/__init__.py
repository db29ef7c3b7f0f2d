"""`om.compile`: records the commands that a function's ops give, so that workers can run them as one graph.

The recording is made by the rules that run ops one by one, so the two cannot disagree. A call goes through:

1. `api.py` and `dynamo.py`: Dynamo captures a graph, which `lines.py` turns into a list of lines.
2. `segments.py` cuts the lines into those that the controller runs, those that run op by op, and those to record.
   `cases.py` says when to record them. At new sizes, `chains.py` records them in the parts that `sizes.py` finds.
3. `recording.py` runs the last kind on the tensors of `stand_ins.py`, while `tape.py` keeps their commands.
4. `schedule.py` orders the commands into a graph for each worker.
5. `runs.py` sends those graphs once and runs them at every call, and `backward.py` ties the results to autograd.
6. `worker/` runs a graph on a worker, and fuses what it can with Inductor.
"""
