"""What the controller and its workers say to each other, and how it travels. Start with `commands.py`."""
