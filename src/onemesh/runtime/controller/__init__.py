"""The user's process: launchers, the command stream, health and profiling."""
