"""The outcome of a search, in words: the recommendation, its reasons, and its limits."""

from collections.abc import Sequence

from autoprec.core.wording import parameter_share, percent, times
from autoprec.jobs.results import Performance
from autoprec.recipes.knobs import Effect
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import KNOBS, Recipe
from autoprec.search import shown, speed_notes
from autoprec.search.candidate import Candidate, State
from autoprec.search.ranking import NOISE
from autoprec.search.search import Search
from autoprec.verdict.findings import Finding
from autoprec.verdict.judge import Doubt
from autoprec.verdict.learning import has_converged, learns

_MOST_NAMES = 4
_BOUNDS = {
    "compute": "compute-bound",
    "memory": "bound by memory traffic",
    "launch": "launch-bound: the GPU waits for Python to hand it small kernels",
}
_WHAT_TO_CHANGE = {
    Doubt.NO_LEARNING: "Raise --steps, change the learning rate, or use an earlier checkpoint.",
    Doubt.NOT_REPEATABLE: "Two runs on one seed got different weights or batches: draw from the "
    "global generators of torch, numpy or random, or seed your own.",
    Doubt.SELF_MADE: "Tune from a later checkpoint, where the gradients are less noisy.",
    Doubt.NO_REFERENCE: "The batch cannot be split to fit; tune with a smaller one.",
}


def named(recipe: Recipe, start: Recipe) -> str:
    changes = ", ".join(map(recipe.describe, recipe.changes(start)))
    return f"{recipe.precision} with {changes}" if changes else str(recipe.precision)


def recommendation(search: Search, winner: Candidate) -> str:
    parts = (_recommendation, _against_today, _left_to_the_card)
    return "".join(part(search, winner) for part in parts) + shown.caveat(search, winner)


def _left_to_the_card(search: Search, winner: Candidate) -> str:
    """Where an estimate cannot tell which side of fp32 the fastest reduced mode is on."""
    others = [c for c in search.candidates if c.mode is not Mode.FP32 and c.in_the_running]
    costs = {c: c.performance for c in others if c.performance and c.performance.speedup_range}
    rival = winner if winner in costs else min(costs, key=lambda c: costs[c].step_ms, default=None)
    if rival is None or not (span := costs[rival].speedup_range) or not span[0] <= 1 <= span[1]:
        return ""
    return (
        f" The estimate for {rival} ranges from {times(span[0])} to {times(span[1])}, so the card "
        "must decide: tune again on it, without --target."
    )


def gain_over_today(search: Search, winner: Candidate) -> float | None:
    today, own = search.ranking.today, winner.performance
    if search.executor.script is None or own is None or own.speedup is None:
        return None
    if today is None:
        return own.speedup
    return (
        own.speedup / speedup
        if (speedup := today.performance and today.performance.speedup)
        else None
    )


def _against_today(search: Search, winner: Candidate) -> str:
    today, gain = search.ranking.today, gain_over_today(search, winner)
    if today is None or gain is None:
        return ""
    if winner.mode is today.mode and not winner.recipe.changes(today.recipe):
        return f" The script already trains in {today.mode}."
    fails = any(c.mode is today.mode and c.failure for c in search.candidates)
    which = ", which fails" if fails else ""
    own = named(today.recipe, today.recipe.twin)
    if today.recipe.compile and not winner.recipe.compile:
        which += ", once you remove that call"
    return f" That is {times(gain)} the speed of the script's own {own}{which}."


def _recommendation(search: Search, winner: Candidate) -> str:
    executor, performance = search.executor, winner.performance
    recipe = named(winner.recipe, executor.method.own_settings)
    assert performance is not None
    assert winner.confirmation is not None
    reference = winner.confirmation.pair.reference
    if winner.is_plain_fp32:
        text = f"Stay with {recipe}: {_why_fp32(search, performance)}."
        if not (learns(reference) or has_converged(reference) or reference.moving_target):
            text += " But fp32 hardly learns in these trials, so `check` cannot guard its learning."
        return text
    fp32 = search.candidates[0].performance
    if fp32 and (slower := slower_than_fp32(search, [winner])):
        memory = performance.memory_bytes / fp32.memory_bytes
        return f"{slower} Still, {recipe} passes, in {memory:.0%} of the memory."
    gains = [f"{times(performance.speedup)} the speed of fp32"] if performance.speedup else []
    if fp32:
        gains.append(f"{performance.memory_bytes / fp32.memory_bytes:.0%} of its memory")
    if not fp32 or not gains:
        gains.append("it fits where fp32 does not")
    how = "estimated for" if performance.speed_source == "estimated" else "measured on"
    text = f"Use {recipe}: {' and '.join(gains)}, {how} the {executor.hardware.name}."
    if winner.mode is Mode.FP32:
        text += f" Stay in fp32: {_why_fp32(search, performance)}."
    elif performance.speedup and winner.gain != 1:
        text += f" The mode alone gives {times(performance.speedup / winner.gain)}."
    if fp32 and fp32.bound and performance.bound and winner.mode is not Mode.FP32:
        now = "" if performance.bound == fp32.bound else f"; now it is {_BOUNDS[performance.bound]}"
        text += f" In fp32 the step is {_BOUNDS[fp32.bound]}{now}."
    is_level = winner.mode is not Mode.FP32 and (performance.speedup or 2) < 1 + NOISE
    if executor.method.objective == "speed" and is_level and fp32:
        text += " It passes, but it is no faster than fp32 here."
    return text


def _why_fp32(search: Search, fp32: Performance) -> str:
    method, others = (
        search.executor.method,
        [c for c in search.candidates if c.mode is not Mode.FP32],
    )
    better = "faster" if method.objective == "speed" else "smaller"
    if not others:
        return "no other mode was asked for"
    if any(candidate.state in (State.FAILED, State.GIVEN_UP) for candidate in others):
        return f"no mode that is {better} passes"
    if fp32.speed_source == "measured":
        return f"no other mode is clearly {better} on the {search.executor.hardware.name}"
    reason = f"no other mode is estimated to be {better} on the {search.executor.hardware.name}"
    return f"{reason}. The step is {_BOUNDS[fp32.bound or 'compute']}"


def refusal(search: Search) -> str:
    if search.hopeless:
        cause = search.reference_findings[0].cause if search.reference_findings else ""
        if cause == "divergence":
            return "No recipe: fp32 diverges too, and no allowed setting made it stable."
        return "No recipe: training fails in fp32 too, so no precision will help."
    tried = [candidate for candidate in search.candidates if candidate.state is State.GIVEN_UP]
    reasons = "; ".join(f"{candidate}: {candidate.failure}" for candidate in tried)
    text = f"{slower_than_fp32(search, tried)} No recipe passes ({reasons}).".lstrip()
    if tried and all(candidate.mode.half_optimizer for candidate in tried):
        mixed = ", ".join(f"{candidate.mode.compute}-mixed" for candidate in tried)
        text += f" Try a mode with fp32 weights: {mixed} or fp16-master."
    return text


def doubt(winner: Candidate) -> str:
    assert winner.confirmation is not None
    verdict = winner.confirmation.verdict
    assert verdict.doubt is not None
    reason = verdict.reason
    if verdict.gradients and verdict.gradients.control:
        reason += (
            f", and rounding the weights moves fp32's own gradients by "
            f"{percent(verdict.gradients.control)}, which would hide any damage"
        )
    elif error := winner.confirmation.run.same_step_error:
        reason += f", and when a step was made again in fp32, {error}"
    advice = _WHAT_TO_CHANGE[verdict.doubt]
    return f"The accuracy of {winner.mode} cannot be judged: {reason}. {advice}"


def slower_than_fp32(search: Search, candidates: Sequence[Candidate]) -> str:
    """A sentence to lead with, if every one of these modes was asked for and costs speed."""
    executor = search.executor
    asked = [c for c in candidates if c.mode in executor.method.precision]
    costs = [c.performance for c in asked]
    speedups = [(cost and cost.speedup) or 1.0 for cost in costs]
    if not speedups or max(speedups) >= 1 - NOISE:
        return ""
    modes = list(map(str, asked))
    how = "estimated for" if executor.emulated else "measured on"
    return (
        f"{' and '.join(modes)} {'is' if len(modes) == 1 else 'are'} slower than fp32: "
        f"{' and '.join(map(times, speedups))} its speed, {how} the {executor.hardware.name}."
    )


def changes(search: Search, winner: Candidate) -> tuple[str, ...]:
    recipe, lines = winner.recipe, []
    for knob in recipe.changes(search.executor.method.own_settings):
        what = recipe.describe(knob)
        if knob == "keep_fp32":
            sizes = search.executor.profile.modules
            share = sum(sizes[name] for name in recipe.keep_fp32) / sizes[""]
            what = f"{', '.join(recipe.keep_fp32)} in fp32 ({parameter_share(share)})"
        if knob == "fp8" and recipe.fp8 and recipe.fp8.skip:
            first, more = recipe.fp8.skip[-_MOST_NAMES:], len(recipe.fp8.skip) - _MOST_NAMES
            others = f" and {more:,} more" if more > 0 else ""
            what = f"{recipe.fp8.scaling} scaling, and {', '.join(first)}{others} in bf16"
        if KNOBS[knob].effect is Effect.SPEED:
            why = speed_notes.gain_of(search, winner, knob)
        elif knob == "fp8" and recipe.fp8 == winner.start.fp8:
            why = "those layers are estimated to be too small to gain"
        elif knob in winner.motives:
            why = _motive(winner.motives[knob])
        elif search.reference_failures:
            why = "fp32 diverges with your settings, so the reference has this change too"
        else:
            why = "found by the search; the recipe fails without it"
        lines.append(f"{what}: {why}.")
    if winner.start.autocast_cache and not recipe.autocast_cache:
        motive = winner.motives.get("autocast_cache")
        why = _motive(motive) if motive else "found by the search"
        lines.append(f"Autocast's cache is off: {why}.")
    scaling = recipe.loss_scale
    if (
        scaling
        and scaling != Recipe(precision=winner.mode).loss_scale
        and "loss_scale" not in (recipe.changes(search.executor.method.own_settings))
    ):
        lines.append(
            f"The loss scale starts at {scaling.init:g}, so that the first steps are not skipped."
        )
    return tuple(lines)


def _motive(finding: Finding) -> str:
    where = f" in {finding.module}" if finding.module else ""
    when = f" ({finding.phase}, step {finding.step})" if finding.phase and finding.step else ""
    return f"without this, {finding.cause}{where}{when}"
