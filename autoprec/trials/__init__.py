"""One training run inside a worker, whichever front end drives it."""
