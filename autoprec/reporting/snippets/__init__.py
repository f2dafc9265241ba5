"""Code that applies a recipe without autoprec, for `autoprec show --for`."""

from autoprec.reporting.snippets.render import FRAMEWORKS, snippet

__all__ = ["FRAMEWORKS", "snippet"]
