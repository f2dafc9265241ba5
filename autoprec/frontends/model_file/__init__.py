"""A model file: loading it, its batches, and the small loop that trains it."""
