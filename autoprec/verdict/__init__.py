"""What a run recorded, and the rules that judge it. Imports no torch."""
