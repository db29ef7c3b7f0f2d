"""What a schedule costs on a network, by formula or by simulation. Start with `model.py`."""
