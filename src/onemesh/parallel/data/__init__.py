"""Data parallelism: `inputs.py` splits the batch, and `gradients.py` reduces the gradients."""
