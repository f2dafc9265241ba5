"""Plugins for Lightning, transformers and pytest. Each is imported only when used."""
