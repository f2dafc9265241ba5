"""Recipes, options, results, the verdict and the files that hold them. Imports no torch."""
