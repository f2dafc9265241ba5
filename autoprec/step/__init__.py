"""The training step under a recipe. `run`, `apply`, trials and the plugins all take this one."""
