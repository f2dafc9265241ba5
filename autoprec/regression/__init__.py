"""The check of a saved baseline against today's code."""
