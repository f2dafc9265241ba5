"""The notes under a search's result."""

from autoprec.core.wording import counted, size
from autoprec.cost.prediction import BATCH_CAP
from autoprec.jobs.results import Performance
from autoprec.recipes.modes import Mode
from autoprec.search import speed_notes
from autoprec.search.ranking import NOISE
from autoprec.search.search import Search
from autoprec.search.shown import not_compared


def main_notes(search: Search) -> tuple[str, ...]:
    """Those that the user may have to act on."""
    executor, winner = search.executor, search.winner
    found = [
        *executor.hardware.warnings,
        *executor.profile.sandbox_notes,
        *executor.allowances.notes,
        *executor.profile.left_out,
    ]
    if winner and winner.confirmation and winner.soak:
        reference = winner.confirmation.pair.reference
        found += [*reference.sandbox_notes, *winner.soak.sandbox_notes]
        if not winner.is_plain_fp32:
            found.append(not_compared(search, reference))
    if winner and winner.performance and not winner.performance.fits:
        found.append(
            f"Warning: at an estimated {size(winner.performance.memory_bytes)}, this batch will "
            f"not fit the {executor.hardware.name}."
        )
    return tuple(dict.fromkeys(found))


def all_notes(search: Search) -> tuple[str, ...]:
    executor, tester = search.executor, search.tester
    found = [*main_notes(search), *executor.profile.notes, *speed_notes.notes(search)]
    if any(
        support != "accelerated"
        for mode, support in executor.hardware.precisions.items()
        if mode.half and not mode.uses_fp8
    ):
        found += executor.hardware.notes
    if executor.hardware.kind == "cpu":
        found.append("This answer is for this CPU. For a GPU's, name one, as in `--target t4`.")
    if tester.split > 1:
        found.append(
            f"fp32 does not fit in memory, so both sides of each comparison trained on batches "
            f"split in {tester.split}. The soak used whole batches."
        )
    if executor.journal.resumed:
        found.append(f"Resumed: {counted(executor.journal.resumed, 'finished run')} not repeated.")
    fp32 = search.candidates[0].performance if search.candidates else None
    if fp32 and fp32.reduced_share and executor.hardware.precisions[Mode.TF32] == "unavailable":
        found.append("The model's own code computes in half precision, even in the fp32 mode.")
    if search.winner and search.winner.mode.half_optimizer and not executor.script:
        found.append(
            f"The weights are stored in {search.winner.mode.weights}. If you keep a moving average "
            "of them, keep it in fp32: in 16 bits its small steps round away, and it hardly moves."
        )
    if search.winner and search.winner.confirmation:
        found += search.winner.confirmation.pair.reference.remarks
    if search.winner and search.winner.soak:
        found += search.winner.soak.remarks
    if search.winner and search.winner.performance:
        found += _performance_notes(search, search.winner.performance, fp32)
    return tuple(dict.fromkeys(found))


def _batch(cost: Performance) -> str:
    largest = cost.largest_batch or 0
    return f"{largest:,}{' or more' if largest >= BATCH_CAP else ''}"


def _performance_notes(search: Search, own: Performance, fp32: Performance | None) -> list[str]:
    profile, found = search.executor.profile, []
    if own.fits and fp32 and not fp32.fits:
        found.append(f"fp32 will not fit the card (an estimated {size(fp32.memory_bytes)}).")
    if own.largest_batch is not None:
        differs = fp32 and fp32.largest_batch != own.largest_batch
        against = f" ({_batch(fp32)} in fp32)" if fp32 and differs else ""
        found.append(
            f"Largest batch estimated to fit: {_batch(own)}{against}; "
            f"yours is {profile.batch_size:,}."
        )
    if profile.loading_ms > NOISE * own.step_ms and profile.loading_ms > 1:
        starved = (
            ", so it, not precision, sets the pace" if profile.loading_ms > own.step_ms else ""
        )
        found.append(f"Loading a step's data takes {profile.loading_ms:.3g} ms here{starved}.")
    return found
