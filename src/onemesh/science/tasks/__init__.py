"""The local half of `map_tasks`."""
