import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from autoprec.recipes.recipe import Recipe
from autoprec.verdict.findings import Fault
from autoprec.verdict.judge import Doubt, Rules, judge
from autoprec.verdict.learning import diverged, has_converged, learns
from autoprec.verdict.measures import Measure, Pair, gap
from autoprec.verdict.runs import Distance, Movement, Run, SameStep

FP32 = [2.0, 1.6, 1.4, 1.2, 1.1, 1.05, 1.0]
FLAT = [1.0] * 7
seeded = settings(derandomize=True, database=None, deadline=None)


def run(losses, **fields):
    return Run(recipe=Recipe(), seed=0, validation=tuple(enumerate(losses)), **fields)


def behind(by, reference=FP32, controls=(), **fields):
    def shifted(by):
        return [reference[0], *(loss + by for loss in reference[1:])]

    return Pair(
        run(shifted(by), **fields), run(reference), tuple(run(shifted(c)) for c in controls)
    )


def gradients(own, control=None, *, batches=3, **tensor):
    return {
        "same_steps": (SameStep(step=10, batches=batches, total=Distance(own, control), **tensor),)
    }


def status(pair, **rules):
    return judge(pair, Rules(**rules)).status


def test_the_gap_is_a_share_of_what_fp32_learned():
    assert gap(*behind(0.03)[:2]) == pytest.approx(0.03)
    assert gap(*behind(0.03, [10 * loss for loss in FP32])[:2]) == pytest.approx(0.003)


def test_how_high_a_validation_spike_goes_is_no_gap():
    spiky = [2.0, 300.0, 1.4, 1.2, 1.1, 1.05, 1.0]
    assert gap(run([2.0, 900.0, *spiky[2:]]), run(spiky)) == 0


@pytest.mark.parametrize(
    ("by", "expected"),
    [(-0.5, "failed"), (-0.03, "passed"), (0.009, "passed"), (0.012, "failed"), (0.2, "failed")],
)
def test_a_run_may_be_neither_behind_nor_far_ahead(by, expected):
    assert status(behind(by)) == expected


def test_a_recipe_with_another_learning_rate_may_be_ahead():
    assert status(behind(-0.5), same_schedule=False) == "passed"


def test_a_miss_wants_controls_and_counts_only_beyond_their_scatter():
    assert judge(behind(0.009), Rules()).controls_wanted == 0
    assert judge(behind(0.1), Rules()).controls_wanted > 0
    explained = judge(behind(0.1, controls=[0.04, -0.04]), Rules())
    assert (explained.status, explained.scatter) == ("passed", pytest.approx(0.04))
    assert status(behind(0.2, controls=[0.04, -0.04])) == "failed"


@pytest.mark.parametrize(
    ("own", "control", "expected"),
    [(0.05, None, "passed"), (0.9, 0.002, "failed"), (0.68, 0.6, "passed"), (1.0, 0.1, "failed")],
)
def test_gradients_are_held_against_their_control(own, control, expected):
    assert status(behind(0.0, **gradients(own, control))) == expected


def test_a_miss_far_beyond_the_scatter_needs_no_more_controls():
    def wanted(control):
        return judge(behind(0.2, controls=[control]), Rules()).controls_wanted

    assert (wanted(0.001), wanted(0.03)) == (2, 6)


def test_a_gap_beyond_one_scatter_is_a_lag_only_where_the_gradients_are_coarse():
    assert judge(behind(0.1, controls=[0.05], **gradients(0.5, 0.4)), Rules()).only_lags
    assert status(behind(0.05, controls=[0.05], **gradients(0.5, 0.4))) == "passed"
    assert status(behind(0.1, controls=[0.05], **gradients(0.01))) == "passed"


def test_one_tensor_cannot_hide_behind_the_total_or_behind_chaos():
    faint = gradients(0.001, 0.001, tensor="aux.weight", of_tensor=Distance(1.0, 0.001))
    verdict = judge(behind(0.0, controls=[0.3], **faint), Rules())
    assert (verdict.reason, verdict.may_be_chance) == ("gradient of aux.weight 100% off", False)


def test_gradients_that_miss_on_one_batch_alone_are_no_damage():
    assert status(behind(0.0, **gradients(0.9, 0.002, batches=1))) == "passed"


@pytest.mark.parametrize(
    "losses",
    [
        FLAT,
        [1.0, 0.9999, 0.9998, 0.9997, 0.9996, 0.9995, 0.9994],
        [1.0, 0.97, 1.03, 0.98, 1.02, 0.97, 1.01],
    ],
    ids=["flat", "hardly", "wobble"],
)
def test_without_learning_it_takes_the_gradients_to_pass(losses):
    assert status(behind(0.0, losses)) == "inconclusive"
    assert status(behind(0.0, losses, **gradients(1.3, 1.4))) == "inconclusive"
    verdict = judge(behind(0.0, losses, **gradients(0.01)), Rules())
    assert (verdict.status, verdict.doubt, verdict.gap) == ("passed", Doubt.NO_LEARNING, None)


def test_a_flat_curve_can_still_contradict_the_gradients():
    assert status(behind(0.2, FLAT, **gradients(0.01))) == "failed"


def test_a_loss_that_falls_far_and_jumps_about_has_learned():
    assert learns(run([0.69, 0.3, 0.0002, 0.9, 0.001, 1.2, 0.0002]))


def test_a_loss_that_falls_only_because_statistics_settle_is_no_learning():
    assert learns(run(FP32))
    assert not learns(run(FP32, weights_moved=False))


def test_a_converged_model_neither_learns_nor_diverges_as_its_tiny_loss_jumps():
    fields = {"untrained_loss": 1.4, "train_losses": (1e-4, 0.3, 1e-3, 0.02)}
    jumpy = run([2e-4, 1e-4, 5e-5, 0.01, 1e-4, 2e-4, 0.01], **fields)
    assert (has_converged(jumpy), learns(jumpy), diverged(jumpy)) == (True, False, False)
    assert diverged(run([2e-4, 1.4, 1.4], untrained_loss=1.4, train_losses=(1e-4, 1.4, 1.4)))


def test_runs_that_did_not_share_their_data_leave_it_to_the_gradients():
    verdict = judge(behind(0.0, fingerprint="other"), Rules())
    assert (verdict.status, verdict.reason) == ("inconclusive", "runs are not repeatable")
    assert status(behind(0.0, fingerprint="other", **gradients(0.01))) == "passed"


@pytest.mark.parametrize(
    ("samples", "metric", "control", "expected"),
    [
        (1000, 0.88, 0.9, "failed"),
        (1000, 0.88, 0.91, "passed"),
        (20, 0.85, 0.9, "passed"),
        (20, 0.8, 0.9, "failed"),
    ],
)
def test_the_metric_may_drop_by_its_tolerance_one_sample_or_its_scatter(
    samples, metric, control, expected
):
    reference = run(FP32, metric=0.9, validation_samples=samples)
    assert (
        status(Pair(run(FP32, metric=metric), reference, (run(FP32, metric=control),))) == expected
    )


@pytest.mark.parametrize(
    ("shift", "expected"),
    [(Distance(0.02), "passed"), (Distance(0.05), "failed"), (Distance(0.05, 0.02), "passed")],
)
def test_validation_in_the_recipes_own_precision_has_a_looser_limit(shift, expected):
    assert status(behind(0.0, own_validation=shift)) == expected


@pytest.mark.parametrize(
    ("tensor", "moved", "reason"),
    [
        ("aux", 0.07, "within tolerance"),
        ("aux", 0.001, "aux moves 0.01x as far as in fp32"),
        ("aux", 0.0, "aux does not move"),
        ("aux", 1.2, "aux moves 12x as far as in fp32"),
        ("gain", 0.0, "within tolerance"),
        ("idle", 0.0, "within tolerance"),
    ],
)
def test_each_matrix_that_moves_in_fp32_must_move_about_as_far(tensor, moved, reason):
    fp32 = {
        "main": Movement(100_000, True, (0.1, 0.1)),
        "aux": Movement(100, True, (0.1, 0.1)),
        "gain": Movement(10, False, (0.1, 0.1)),
        "idle": Movement(100, True, (1e-6, 1e-6)),
    }
    own = fp32 | {tensor: fp32[tensor]._replace(distances=(moved, moved))}
    pair = Pair(run(FP32, movement=own), run(FP32, movement=fp32))
    assert judge(pair, Rules(compare_updates=True)).reason == reason


def test_half_weights_are_held_to_the_final_loss_too():
    pair = behind(0.008, [2.0, 1.0, 0.5, 0.2, 0.1, 0.07, 0.05])
    assert status(pair) == "passed"
    assert judge(pair, Rules(hold_final_loss=True)).reason == "final loss 0.058 against 0.05"


def test_a_huge_first_loss_does_not_hide_a_far_worse_last_one():
    verdict = judge(behind(1.0, [404.0, 4.0, 0.1, 0.07, 0.06, 0.06, 0.06]), Rules())
    assert [miss.measure for miss in verdict.misses] == [Measure.FINAL_LOSS]
    assert status(behind(0.002, [2.0, 1.0, 0.3, 0.1, 0.01, 0.002, 0.001])) == "passed"


def test_a_spike_that_leaves_nothing_learned_is_divergence():
    assert diverged(
        run([1.4, 9.0, 1.5, 1.4, 1.4, 1.4, 1.4], train_losses=(1.4, 300.0, 1.4, 1.4, 1.4))
    )
    assert not diverged(run(FP32, train_losses=(2.0, 300.0, 1.4, 1.2, 1.0)))


def test_a_finite_blow_up_is_divergence():
    assert diverged(run([1.0, 50.0], train_losses=(1.0, 5.0, 80.0)))
    assert not diverged(run([1.0, 3.0], train_losses=(1.0, 0.1, 0.01)))  # overfitting


falls = st.lists(st.floats(0.05, 1), min_size=6, max_size=6)
excesses = st.lists(st.floats(-0.2, 0.2), min_size=6, max_size=6)


def curves(falls, excesses):
    reference = [10 - sum(falls[:count]) for count in range(7)]
    return [reference[0], *(a + b for a, b in zip(reference[1:], excesses, strict=True))], reference


@seeded
@given(falls, excesses, st.floats(1e-9, 1e9), st.floats(-9, 0))
def test_the_gap_ignores_the_scale_and_offset_of_the_loss(falls, excesses, factor, offset):
    own, reference = curves(falls, excesses)
    moved = [run([factor * (loss + offset) for loss in losses]) for losses in (own, reference)]
    assert gap(*moved) == pytest.approx(gap(run(own), run(reference)), abs=1e-6)


@seeded
@given(falls, st.lists(st.floats(0, 0.2), min_size=6, max_size=6), st.floats(0, 1))
@example([0.1] * 6, [0.1] * 6, 1.0)
def test_a_run_further_behind_never_passes_where_a_nearer_one_fails(falls, excesses, worse_by):
    own, reference = curves(falls, excesses)
    worse = [own[0], *(loss + worse_by for loss in own[1:])]
    statuses = [status(Pair(run(losses), run(reference))) for losses in (own, worse)]
    assert statuses != ["failed", "passed"]
    assert statuses[0] == "failed" or gap(run(own), run(reference)) <= 0.0101


@pytest.mark.parametrize("kind", ["non-finite", "collapse", "headroom", "crash"])
def test_a_fault_fails_whatever_the_scatter(kind):
    verdict = judge(
        behind(0.0, controls=[1.0], fault=Fault(kind=kind, summary="it broke")), Rules()
    )
    assert (verdict.status, verdict.may_be_chance) == ("failed", False)
