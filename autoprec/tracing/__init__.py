"""Observers of the values in a pass."""
