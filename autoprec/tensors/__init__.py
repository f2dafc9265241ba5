"""Tensors in batches and in ops' arguments, and the generators that draw them."""
