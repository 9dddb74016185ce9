"""The project's speed floors, and the command that checks them: `python -m benchmarks`."""
