"""Inside an unedited script's process: the hooks that put its own loop under a recipe."""
