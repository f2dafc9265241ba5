"""The outcome of a contest, in words: the recommendation, its reasons, and its limits."""

from autoprec.core.findings import Finding
from autoprec.core.modes import Mode
from autoprec.core.recipe import Recipe
from autoprec.core.results import Performance
from autoprec.core.verdict import learns
from autoprec.core.wording import counted, parameter_share, percent, size, times
from autoprec.tuning.contest import Contest
from autoprec.tuning.ranking import NOISE, Contender

_BOUNDS = {
    "compute": "compute-bound",
    "memory": "bound by memory traffic",
    "launch": "launch-bound: the GPU waits for Python to hand it small kernels",
}
_WHAT_TO_CHANGE = {
    "fp32 hardly learns": "Raise --steps, change the learning rate, or use an earlier checkpoint.",
    "runs are not repeatable": "Two runs on one seed got different weights or batches: draw "
    "from the global generators of torch, numpy or random, or seed your own.",
    "the seeds disagree": "Training is so chaotic that luck outweighs precision: raise --steps "
    "and --val-batches, lower the learning rate, or raise --tolerance.",
    "fp32: out of memory": "The batch cannot be split to fit; tune with a smaller one.",
}


def named(recipe: Recipe, start: Recipe) -> str:
    changes = ", ".join(map(recipe.describe, recipe.changes(start)))
    return f"{recipe.precision} with {changes}" if changes else str(recipe.precision)


def recommendation(contest: Contest, winner: Contender) -> str:
    lab, performance = contest.lab, winner.performance
    recipe = named(winner.recipe, lab.method.own_settings)
    assert performance is not None
    if winner.mode is Mode.FP32:
        text = f"Stay with {recipe}: {_why_fp32(contest, performance)}."
        if winner.confirmation and not learns(winner.confirmation.pairs[0].reference):
            text += " But fp32 hardly learns in these trials, so `check` cannot guard its learning."
        return text
    fp32 = contest.contenders[0].performance
    gains = [f"{times(performance.speedup)} the speed of fp32"] if performance.speedup else []
    if fp32:
        gains.append(f"{performance.memory_bytes / fp32.memory_bytes:.0%} of its memory")
    if not fp32 or not gains:
        gains.append("it fits where fp32 does not")
    how = "estimated for" if performance.speed_source == "estimated" else "measured on"
    text = f"Use {recipe}: {' and '.join(gains)}, {how} the {lab.hardware.name}."
    if fp32 and fp32.bound and performance.bound:
        now = "" if performance.bound == fp32.bound else f"; now it is {_BOUNDS[performance.bound]}"
        text += f" In fp32 the step is {_BOUNDS[fp32.bound]}{now}."
    if lab.method.objective == "speed" and (performance.speedup or 2) < 1 + NOISE and fp32:
        text += " It passes, but it is no faster than fp32 here."
    return text


def _why_fp32(contest: Contest, fp32: Performance) -> str:
    method, others = contest.lab.method, contest.contenders[1:]
    better = "faster" if method.objective == "speed" else "smaller"
    if not others:
        return "no other mode was asked for"
    if any(contender.state == "given-up" for contender in others):
        return f"no mode that is {better} passes"
    if fp32.speed_source == "measured":
        return f"no other mode is clearly {better} on the {contest.lab.hardware.name}"
    reason = f"no other mode is estimated to be {better} on the {contest.lab.hardware.name}"
    return f"{reason}. The step is {_BOUNDS[fp32.bound or 'compute']}"


def refusal(contest: Contest) -> str:
    if contest.hopeless:
        cause = contest.reference_findings[0].cause if contest.reference_findings else ""
        if cause == "divergence":
            return "No recipe: fp32 diverges too, and no allowed setting made it stable."
        return "No recipe: training fails in fp32 too, so no precision will help."
    tried = [contender for contender in contest.contenders if contender.state == "given-up"]
    reasons = "; ".join(f"{contender.mode}: {contender.reason}" for contender in tried)
    text = f"No recipe passes ({reasons})."
    if tried and all(contender.mode.half_optimizer for contender in tried):
        mixed = ", ".join(f"{contender.mode.half}-mixed" for contender in tried)
        text += f" Try a mode with fp32 weights: {mixed} or fp16-master."
    return text


def doubt(winner: Contender) -> str:
    assert winner.confirmation is not None
    reason = winner.confirmation.verdict.reason
    advice = _WHAT_TO_CHANGE.get(
        reason, "Raise --steps or --tolerance, or use deterministic kernels."
    )
    return f"The accuracy of {winner.mode} cannot be judged: {reason}. {advice}"


def changes(contest: Contest, winner: Contender) -> tuple[str, ...]:
    recipe, lines = winner.recipe, []
    for knob in recipe.changes(contest.lab.method.own_settings):
        what = recipe.describe(knob)
        if knob == "keep_fp32":
            sizes = contest.lab.profile.modules
            share = sum(sizes[name] for name in recipe.keep_fp32) / sizes[""]
            what = f"{', '.join(recipe.keep_fp32)} in fp32 ({parameter_share(share)})"
        if knob in winner.motives:
            why = _motive(winner.motives[knob])
        elif contest.reference_failures:
            why = "fp32 diverges with your settings, so the reference has this change too"
        else:
            why = "found by the search; the recipe fails without it"
        lines.append(f"{what}: {why}.")
    scaling = recipe.loss_scale
    if (
        scaling
        and scaling != Recipe(precision=winner.mode).loss_scale
        and "loss_scale" not in (recipe.changes(contest.lab.method.own_settings))
    ):
        lines.append(f"The loss scale starts at {scaling.init:g}, where no step is skipped.")
    return tuple(lines)


def _motive(finding: Finding) -> str:
    where = f" in {finding.module}" if finding.module else ""
    when = f" ({finding.phase}, step {finding.step})" if finding.phase and finding.step else ""
    return f"without this, {finding.cause}{where}{when}"


def shown(contest: Contest, winner: Contender) -> tuple[str, ...]:
    """What was and was not shown for the recipe."""
    assert winner.confirmation is not None
    assert winner.soak is not None
    lab, confirmation, soak = contest.lab, winner.confirmation, winner.soak
    run, reference = confirmation.pairs[0]
    rooms = [room for room in (run.headroom, soak.headroom) if room]
    lines = [
        f"Finite on {counted(len(seeds_of(winner)), 'seed')}, for up to "
        f"{counted(max(run.steps, soak.steps), 'step')}"
        + (f"; fp16 values stayed {times(min(rooms))} below the limit." if rooms else ".")
    ]
    if (gap := confirmation.verdict.gap) is not None and confirmation.verdict.status == "passed":
        metric = ""
        if run.metric is not None and reference.metric is not None:
            metric = f"; metric {run.metric:.4g} against {reference.metric:.4g}"
        lines.append(
            f"Gap to fp32 {percent(gap)} (limit {lab.method.tolerance * 100:g}%) on a fresh seed; "
            f"final validation loss {run.losses[-1]:.4g} against fp32's "
            f"{reference.losses[-1]:.4g}, from {reference.losses[0]:.4g}{metric}."
        )
    if confirmation.twin_gap is not None:
        lines.append(
            f"Gap to fp32 with the same optimizer changes {percent(confirmation.twin_gap)}, "
            "which is the effect of precision alone."
        )
    if (error := confirmation.diagnosis.gradient_error) is not None and gap is None:
        lines.append(f"On one batch, the gradients are within {percent(error)} of fp32's.")
    unseen = "longer runs, and batches beyond those used"
    if lab.emulated:
        unseen = (
            f"anything on a real {lab.hardware.name} (arithmetic emulated on the CPU); {unseen}"
        )
    return (*lines, f"Not shown: {unseen}.")


def seeds_of(winner: Contender) -> set[int]:
    assessments = filter(None, (winner.trial, winner.confirmation))
    seeds = {run.seed for assessment in assessments for run, _ in assessment.pairs}
    return seeds | ({winner.soak.seed} if winner.soak else set())


def notes(contest: Contest) -> tuple[str, ...]:
    lab, assessor = contest.lab, contest.assessor
    found = [*lab.profile.notes, *lab.hardware.warnings]
    if any(support != "accelerated" for m, support in lab.hardware.precisions.items() if m.half):
        found += lab.hardware.notes
    if lab.hardware.kind == "cpu":
        found.append("This answer is for this CPU. For a GPU's, name one, as in `--target t4`.")
    if assessor.split > 1:
        found.append(
            f"fp32 does not fit in memory, so both sides of each comparison trained on batches "
            f"split in {assessor.split}. The soak used whole batches."
        )
    if lab.journal.resumed:
        found.append(f"Resumed: {counted(lab.journal.resumed, 'finished run')} not repeated.")
    fp32 = contest.contenders[0].performance if contest.contenders else None
    if fp32 and fp32.reduced_share and lab.hardware.precisions[Mode.TF32] == "unavailable":
        found.append("The model's own code computes in half precision, even in the fp32 mode.")
    if contest.winner and contest.winner.performance:
        found += _performance_notes(contest, contest.winner.performance, fp32)
    return tuple(found)


def _performance_notes(contest: Contest, own: Performance, fp32: Performance | None) -> list[str]:
    profile, found = contest.lab.profile, []
    if not own.fits:
        found.append(
            f"Warning: at an estimated {size(own.memory_bytes)}, this batch will not fit the "
            f"{contest.lab.hardware.name}."
        )
    elif fp32 and not fp32.fits:
        found.append(f"fp32 will not fit the card (an estimated {size(fp32.memory_bytes)}).")
    if own.largest_batch is not None:
        against = f" ({fp32.largest_batch:,} in fp32)" if fp32 and fp32 is not own else ""
        found.append(
            f"Largest batch estimated to fit: {own.largest_batch:,}{against}; "
            f"yours is {profile.batch_size:,}."
        )
    if profile.loading_ms > NOISE * own.step_ms and profile.loading_ms > 1:
        starved = (
            ", so it, not precision, sets the pace" if profile.loading_ms > own.step_ms else ""
        )
        found.append(f"Loading a step's data takes {profile.loading_ms:.3g} ms here{starved}.")
    return found
