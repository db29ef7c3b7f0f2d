"""`compile`: Dynamo captures a function, and we record the commands that its ops give on stand-in tensors.

The recording is made by the rules that run ops one by one, so the two cannot disagree.
"""
