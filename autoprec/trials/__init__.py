"""One training run inside a worker: its loop, its record, and its cost."""
