"""New tensors, of which each worker builds only its own piece. Start with `factories.py`."""
