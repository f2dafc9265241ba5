"""Works out what a recipe needs and fills in a framework's template."""

import inspect
import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from autoprec.core.errors import AutoprecError, suggestion
from autoprec.recipes.loss_scaling import next_loss_scale
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe

FRAMEWORKS = ("torch", "lightning", "transformers", "accelerate", "fastai")


def snippet(
    recipe: Recipe,
    framework: str,
    *,
    from_script: bool = False,
    today: Mode | None = None,
    sharded: bool = False,
) -> str:
    """Python source that trains under the recipe. Its comments name what it cannot express.

    A recipe `from_script` was tested with the loss in fp32, outside the model's call. `today` is
    the mode that the script trains in by itself.
    """
    if framework not in FRAMEWORKS:
        raise AutoprecError(
            f"there is no code for '{framework}'{suggestion(framework, FRAMEWORKS)}; "
            f"choose from {', '.join(FRAMEWORKS)}"
        )
    template = "switch" if _switch_suffices(recipe, framework, today) else framework
    needs = _needs(recipe, from_script) | {"framework": framework, "today": today}
    if sharded:
        template, needs["left_out"] = "fsdp", recipe.twin.differences(Recipe())
    code = _environment().get_template(f"{template}.py.jinja").render(needs)
    if left_out := [k for k in recipe.differences(Recipe()) if k not in _knobs_in_templates()]:
        code = f"# This code leaves out {', '.join(left_out)}, which autoprec.apply sets.\n{code}"
    return re.sub(r"\n{3,}", "\n\n", code).strip() + "\n"


def _is_plain(recipe: Recipe) -> bool:
    """Whether it is no more than the usual autocast and GradScaler, TF32, or fp32."""
    mode = recipe.precision
    changes = set(recipe.changes(Recipe())) - {"fused_optimizer"}
    return not (changes or mode.half_weights or mode.uses_fp8)


def _switch_suffices(recipe: Recipe, framework: str, today: Mode | None) -> bool:
    mode = recipe.precision
    if not _is_plain(recipe):
        return False
    if framework == "torch":  # only a script is known to need no casts of its weights and batches
        return today is not None and not today.half_weights
    if framework == "fastai":  # it cannot turn autocast's cache off
        return recipe.autocast_cache or not mode.autocasts
    return True


def _needs(recipe: Recipe, from_script: bool) -> dict[str, Any]:
    mode, kept = recipe.precision, recipe.keep_fp32 if recipe.precision.half else ()
    changes_lr = recipe.lr_scale != 1 or recipe.warmup_steps > 1
    settings = (
        bool(set(recipe.twin.differences(Recipe())) - {"clip_norm"}) or recipe.fused_optimizer
    )
    step_changes = (
        settings,
        recipe.channels_last,
        recipe.clip_norm,
        recipe.small_updates,
    )
    wraps_calls = from_script and mode.half is not None
    changes_weights = mode.half_weights or recipe.channels_last
    has_scope = wraps_calls or changes_weights or mode.uses_fp8
    frozen_base = "autocast() if frozen else nullcontext()" if mode.half else None
    return {
        "recipe": recipe,
        "mode": mode,
        "is_plain": _is_plain(recipe),
        "from_script": from_script,
        "dtype": f"torch.{mode.compute.dtype}",
        "batch_dtype": "torch.float32" if from_script else f"torch.{mode.weights.dtype}",
        "autocasts_loss": mode.autocasts and not from_script,
        "autocasts": mode.autocasts or wraps_calls,
        "wraps_calls": wraps_calls,
        "changes_weights": changes_weights,
        "has_scope": has_scope,
        # The contexts for a training step's forward pass and for any other, where they need one.
        "training": "training()" if has_scope else "autocast()" if mode.autocasts else None,
        "evaluation": "as_written(model)" if changes_weights else frozen_base,
        "scale": recipe.loss_scale,
        "next_loss_scale": inspect.getsource(next_loss_scale),
        "clip": recipe.clip_norm,
        "master": mode.master_weights,
        # Users' text reaches the code only as string literals, never as comments.
        "kept": [repr(name) for name in kept],
        "skipped": [repr(name) for name in (*kept, *recipe.fp8.skip)] if recipe.fp8 else [],
        "fp32_modules": bool(kept) or mode.master_weights,
        "changes_lr": changes_lr,
        "settings": settings,
        "own_step": any(step_changes),
    }


@cache
def _knobs_in_templates() -> set[str]:
    """Any other is named in a comment, so that the code never drops one in silence."""
    templates = files(__package__).joinpath("templates").iterdir()
    sources = [inspect.getsource(_needs), *(file.read_text("utf-8") for file in templates)]
    return set(re.findall(r"\brecipe\.(\w+)", " ".join(sources)))


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
