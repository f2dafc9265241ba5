"""A recipe: its modes, formats and knobs. Imports no torch."""
