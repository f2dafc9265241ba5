"""The user's model file: loading it, its batches, and adapters for frameworks."""
