"""The search for a recipe, and the test that each candidate takes."""
