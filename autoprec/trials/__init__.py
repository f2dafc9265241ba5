"""Short training runs, their timing, and the processes that carry them out."""
