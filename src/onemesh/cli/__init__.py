"""The `onemesh` command line: a module for each subcommand, and their shared options. Start with `main.py`."""
