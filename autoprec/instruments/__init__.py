"""Observers of a training step: value ranges, the op tracer and the op counts."""
