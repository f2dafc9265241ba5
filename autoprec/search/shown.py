"""What the trials did and did not show for a recipe, in words."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from autoprec.core.wording import counted, percent, times
from autoprec.search.candidate import Candidate
from autoprec.search.metric_names import unread_metrics
from autoprec.search.search import Search
from autoprec.search.tester import RecipeResult
from autoprec.verdict.judge import Doubt, same_step_speaks
from autoprec.verdict.learning import has_converged
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import Measure
from autoprec.verdict.runs import Run

_MOST_NAMES = 4


def what_was_shown(search: Search, winner: Candidate) -> tuple[str, ...]:
    assert winner.confirmation is not None
    assert winner.soak is not None
    confirmation, soak, executor = winner.confirmation, winner.soak, search.executor
    run = confirmation.run
    rooms = [room for room in (run.headroom, soak.headroom) if room]
    finite = (
        f"Finite on {counted(len(seeds_of(winner)), 'seed')}, for up to "
        f"{counted(max(run.steps, soak.steps), 'step')}"
        + (f"; fp16 values stayed {times(min(rooms))} below the limit." if rooms else ".")
    )
    unseen = [*_unseen(confirmation), "longer runs, and batches beyond those used"]
    if winner.recipe.compile and winner.mode.compute.needs_scaling:
        unseen.insert(0, "the compiled code's headroom (the soak watches each op, so it is eager)")
    if executor.emulated:
        unseen.insert(
            0, f"anything on a real {executor.hardware.name} (arithmetic emulated on the CPU)"
        )
    return (
        finite,
        *_same_step(confirmation),
        *_curve(
            confirmation, executor.method.tolerance, "training" if executor.script else "validation"
        ),
        *_metric(confirmation),
        *_reported(confirmation),
        f"Not shown: {'; '.join(unseen)}.",
    )


def caveat(search: Search, winner: Candidate) -> str:
    """Sentences for the summary: what the pass rests on, and what a script left untested."""
    assert winner.confirmation is not None
    assert winner.soak is not None
    witness = "" if winner.is_plain_fp32 else _only_witness(winner.confirmation)
    unread = unread_metrics(search.executor.method, winner.confirmation.pair.reference)
    return " ".join([witness, *winner.soak.caveats, *unread])


def not_compared(search: Search, reference: Run) -> str:
    """One line: what runs as it is written, and what no trial has trained."""
    script = search.executor.script is not None
    lines = f" (as at {_few(reference.left_alone)})" if reference.left_alone else ""
    parts = [f"Left as written: evaluation, and any other call outside a training step{lines}."]
    if not script:
        parts = ["Left as written: every pass outside a training step."]
    weights = {name: one for name, one in reference.movement.items() if not one.is_buffer}
    moved = [name for name, one in weights.items() if one.distances[-1]]
    for frozen, title in ((True, "Frozen in the trials"), (False, "Never reached by a gradient")):
        idle = [n for n, one in weights.items() if not one.distances[-1] and one.follows == frozen]
        if modules := _widest_modules(idle, moved):
            parts.append(f"{title}: {_few(modules)}.")
    return " ".join(parts)


def _widest_modules(weights: list[str], others: list[str]) -> list[str]:
    """For each weight, the outermost module around it that holds none of the others."""

    def owners(name: str) -> list[str]:
        return list(accumulate(name.split("."), "{}.{}".format))

    mixed = {owner for name in others for owner in owners(name)}
    found = (next(o for o in owners(name) if o not in mixed) for name in weights)
    return list(dict.fromkeys(found))


def _few(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _only_witness(confirmation: RecipeResult) -> str:
    verdict, (run, reference, _) = confirmation.verdict, confirmation.pair
    if verdict.doubt:
        no_learning = verdict.doubt is Doubt.NO_LEARNING
        why = why_no_learning(reference) if no_learning else verdict.doubt.value
        return f" The pass rests on the gradients, since {why}."
    if verdict.comparisons and not same_step_speaks(run):
        return f" The pass rests on the learning curve alone: {_why_no_gradients(run)}."
    return ""


def why_no_learning(reference: Run) -> str:
    first, last = reference.losses[0], reference.losses[-1]
    if reference.curves:
        return "none of fp32's losses falls steadily"
    if has_converged(reference):
        return "the model has converged"
    if last > first + reference.loss_size:
        return f"fp32's own validation loss rises, from {first:.3g} to {last:.3g}"
    fell = (
        reference.weights_moved and reference.progress > LIMITS.least_learned * reference.loss_size
    )
    return "fp32's validation loss jumps about" if fell else Doubt.NO_LEARNING.value


def _why_no_gradients(run: Run) -> str:
    if run.same_steps:
        return "rounding alone makes noise of the gradients"
    if run.same_step_error:
        return f"when a step was made again in fp32, {run.same_step_error}"
    return "fp32 gave no gradients to compare with"


def seeds_of(winner: Candidate) -> set[int]:
    results = filter(None, (winner.trial, winner.confirmation))
    seeds = {run.seed for result in results for run in result.runs}
    return seeds | ({winner.soak.seed} if winner.soak else set())


def _same_step(confirmation: RecipeResult) -> Iterator[str]:
    verdict, (run, reference, _) = confirmation.verdict, confirmation.pair
    if verdict.gradients:
        own, control = verdict.gradients
        text = f"On the same weights and batch, the gradients are within {percent(own)} of fp32's"
        if control is not None:
            text += f"; rounding the weights alone moves them {percent(control)}"
        yield text + ("." if same_step_speaks(run) else ", which would hide any damage.")
    if (updates := verdict.of(Measure.UPDATES)) and run.recipe.small_updates != "stochastic":
        frozen = [
            name
            for name, own in run.movement.items()
            if not (own.is_matrix or own.is_statistic)
            and name in reference.movement
            and own.distances[-1] * LIMITS.movement_ratio < reference.movement[name].distances[-1]
        ]
        ratio = times(math.exp(updates.value))
        lag = f" {len(frozen)} gains or biases lag, such as {frozen[0]}." if frozen else ""
        yield f"Each weight matrix moves as far as in fp32, to within {ratio}.{lag}"


def _curve(confirmation: RecipeResult, tolerance: float, kind: str) -> Iterator[str]:
    verdict, (run, reference, controls) = confirmation.verdict, confirmation.pair
    if not verdict.of(Measure.FINAL_LOSS):
        return
    if reference.curves:
        yield f"Each of the script's {len(reference.curves)} losses was judged. Below is their sum."
    losses = (
        f"final {kind} loss {run.losses[-1]:.4g} against fp32's {reference.losses[-1]:.4g}, "
        f"from {reference.losses[0]:.4g}"
    )
    behind = verdict.of(Measure.BEHIND)
    if verdict.gap is None or behind is None:
        why = why_no_learning(reference)
        yield f"The curve shows only that the recipe does no worse, since {why}: {losses}."
    elif verdict.scatter is None:
        yield f"Gap to fp32 {percent(verdict.gap)} (limit {tolerance * 100:g}%); {losses}."
    else:
        yield (
            f"Gap to fp32 {percent(verdict.gap)}, where fp32's own scatter is "
            f"{percent(verdict.scatter)} ({counted(len(controls), 'control run')}), so the curve "
            f"shows no damage under {percent(behind.limit)}; {losses}."
        )
    if confirmation.twin_gap is not None:
        yield (
            f"Gap to fp32 with the same optimizer changes {percent(confirmation.twin_gap)}, "
            "which is the effect of precision alone."
        )
    if misses := [other.verdict.reason for other in confirmation.other_seeds if other.failed]:
        seeds = len(confirmation.runs)
        yield f"Of {seeds} seeds, {len(misses)} missed ({'; '.join(misses)}), as chance allows."


def _metric(confirmation: RecipeResult) -> Iterator[str]:
    drop, (run, reference, _) = confirmation.verdict.of(Measure.METRIC), confirmation.pair
    if drop is None or run.metric is None or reference.metric is None:
        return
    text = f"evaluate() gives {run.metric:.4g} against fp32's {reference.metric:.4g}"
    if drop.scatter:
        text += f", whose own scatter is {drop.scatter:.2g}"
    if run.own_metric:
        text += f"; run in {run.recipe.precision} itself, {run.metric - run.own_metric.own:.4g}"
    yield f"{text}."
    if run.numpy_of_bf16:
        yield f"That took a .float() at {run.numpy_of_bf16}, since NumPy has no bf16. Add it."


def _reported(confirmation: RecipeResult) -> Iterator[str]:
    compared = {one.metric: one for one in confirmation.verdict.comparisons}
    for true in confirmation.pair.reference.metrics:
        if (found := compared.get(true.name)) and (own := confirmation.run.metric_like(true)):
            scatter = f", given fp32's own scatter of {found.scatter:.2g}" if found.scatter else ""
            yield (
                f"After {counted(own.step, 'step')}, {true.name} is {own.value:.4g} against fp32's "
                f"{true.value:.4g}. It may be worse by {found.limit:.2g}{scatter}."
            )


def _unseen(confirmation: RecipeResult) -> Iterator[str]:
    verdict, (run, reference, _) = confirmation.verdict, confirmation.pair
    if verdict.comparisons and not verdict.gradients:
        yield f"the gradients on the same step ({_why_no_gradients(run)})"
    if verdict.doubt in (Doubt.NO_LEARNING, Doubt.SELF_MADE):
        yield "small errors that add up while a model learns"
    if verdict.doubt is Doubt.NOT_REPEATABLE:
        yield "a small gap, since two runs on one seed got different weights or batches"
    if (drop := verdict.of(Measure.METRIC)) and 0 < abs(reference.metric or 0.0) < drop.limit:
        yield f"any harm to evaluate(), which is smaller than its limit of {drop.limit:.2g}"
    if run.lagging_statistics:
        yield "how well it validates in its own precision, since batch-norm statistics still lag"
    if run.evaluate_error:
        yield f"evaluate() in {run.recipe.precision}, where it cannot run ({run.evaluate_error})"
