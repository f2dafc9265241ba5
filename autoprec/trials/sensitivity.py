"""Whether a large error of the control comes from a few modules, or from all of them together.

An error that is spread is chaos, and no recipe could avoid it. One that a few modules cause is
damage, which keeping those in fp32 mends.
"""

from collections.abc import Callable, Collection

from torch import Tensor, nn

from autoprec.verdict.limits import LIMITS


def sensitive_modules(
    model: nn.Module, error: float, error_from: Callable[[Collection[Tensor]], float]
) -> tuple[str, ...]:
    """`error_from` gives the error with only those weights disturbed. `error` is for all."""
    layers = {
        name: weights
        for name, module in model.named_modules()
        if (weights := list(module.parameters(recurse=False)))
    }

    def error_of(names: Collection[str]) -> float:
        return error_from({weight for name in names for weight in layers[name]})

    found: list[str] = []
    left, most = error, min(LIMITS.few_modules, len(layers) // 2)
    while len(found) < most:
        others = [name for name in layers if name and name not in found]
        found.append(_worst(others, error_of))
        before, left = left, error_of([name for name in layers if name not in found])
        if left < LIMITS.spread_share * error:
            return tuple(found)
        # Errors add as squares, and the worst of a few has at least its share.
        if left**2 > before**2 * (1 - 1 / (LIMITS.few_modules + 1)):
            break
    return ()


def weights_outside(model: nn.Module, modules: Collection[str]) -> set[Tensor]:
    spared = {weight for name in modules for weight in model.get_submodule(name).parameters()}
    return {weight for weight in model.parameters() if weight not in spared}


def _worst(names: list[str], error_of: Callable[[list[str]], float]) -> str:
    """By halving."""
    while len(names) > 1:
        half = len(names) // 2
        names = max(names[:half], names[half:], key=error_of)
    return names[0]
