"""Save and load, on any mesh."""
