"""Works out what a recipe needs and fills in a framework's template."""

import inspect
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from autoprec.core.errors import AutoprecError, suggestion
from autoprec.core.loss_scaling import LossScale, next_loss_scale
from autoprec.core.recipe import Recipe

FRAMEWORKS = ("torch", "lightning", "transformers", "accelerate", "fastai")

# Any other knob is named in a comment, so that the code never drops one in silence.
_KNOBS_IN_TEMPLATES = {
    "keep_fp32",
    "loss_scale",
    "eps",
    "clip_norm",
    "lr_scale",
    "warmup_steps",
    "amsgrad",
}


def snippet(recipe: Recipe, framework: str) -> str:
    """Python source that trains under the recipe. Its comments name what it cannot express."""
    if framework not in FRAMEWORKS:
        raise AutoprecError(
            f"there is no code for '{framework}'{suggestion(framework, FRAMEWORKS)}; "
            f"choose from {', '.join(FRAMEWORKS)}"
        )
    code = _environment().get_template(f"{framework}.py.jinja").render(_needs(recipe, framework))
    if left_out := [k for k in recipe.differences(Recipe()) if k not in _KNOBS_IN_TEMPLATES]:
        code = f"# This code leaves out {', '.join(left_out)}, which autoprec.apply sets.\n{code}"
    return re.sub(r"\n{3,}", "\n\n", code).strip() + "\n"


def _needs(recipe: Recipe, framework: str) -> dict[str, Any]:
    mode, scale = recipe.precision, recipe.loss_scale
    master = mode.master_weights
    # GradScaler refuses fp16 gradients, and frameworks offer it only beside fp16 autocast.
    grad_scaler = mode.autocasts and mode.compute.needs_scaling and scale is not None
    if framework == "fastai" and scale and not scale.dynamic:
        grad_scaler = False  # fastai builds its own, which is always dynamic
    kept = recipe.keep_fp32 if mode.half else ()
    fp32_modules = bool(kept) or master
    changes_lr = recipe.lr_scale != 1 or recipe.warmup_steps > 1
    return {
        "recipe": recipe,
        "mode": mode,
        "dtype": f"torch.{mode.compute.dtype}",
        "scale": scale,
        "next_loss_scale": inspect.getsource(next_loss_scale),
        "clip": recipe.clip_norm,
        "master": master,
        # Users' text reaches the code only as string literals, never as comments.
        "kept": [repr(name) for name in kept],
        "fp32_modules": fp32_modules,
        "grad_scaler": grad_scaler,
        "scaler_settings": _scaler_settings(scale),
        "own_step": master or (scale is not None and not grad_scaler),
        "changes_lr": changes_lr,
        "splits_eps": recipe.eps is not None and mode.half_weights and fp32_modules,
        "prepares": master or changes_lr or recipe.amsgrad or recipe.eps is not None,
    }


def _scaler_settings(scale: LossScale | None) -> list[str]:
    """The keyword arguments of GradScaler that differ from its defaults."""
    if scale is None:
        return ["enabled=False"]
    default = LossScale()
    settings = [f"init_scale={scale.init!r}"] if scale.init != default.init else []
    if scale.dynamic and scale.growth_interval != default.growth_interval:
        settings.append(f"growth_interval={scale.growth_interval}")
    return settings


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
