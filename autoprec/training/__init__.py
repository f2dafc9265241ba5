"""A recipe applied to a model and its optimizer: the one training step."""
