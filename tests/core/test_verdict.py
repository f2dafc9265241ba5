import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoprec.core.recipe import Recipe
from autoprec.core.runs import Fault, Run
from autoprec.core.verdict import Limits, Pair, clearly_behind, diverged, gap, judge, learns

FP32 = [2.0, 1.6, 1.4, 1.2, 1.1, 1.05, 1.0]
seeded = settings(derandomize=True, database=None, deadline=None)


def run(losses, **fields):
    return Run(recipe=Recipe(), seed=0, validation=tuple(enumerate(losses)), **fields)


def behind(by, reference=FP32, **fields):
    losses = [reference[0], *(loss + by for loss in reference[1:])]
    return Pair(run(losses, **fields), run(reference))


def test_the_gap_is_a_share_of_what_fp32_learned():
    assert gap(*behind(0.03)) == pytest.approx(0.03)
    assert gap(*behind(0.03, [10 * loss for loss in FP32])) == pytest.approx(0.003)


@pytest.mark.parametrize(
    ("by", "status", "borderline"),
    [
        (-0.03, "passed", False),
        (-0.5, "passed", True),
        (0.009, "passed", False),
        (0.012, "failed", True),
        (0.2, "failed", False),
    ],
)
def test_the_limit_is_one_sided(by, status, borderline):
    verdict = judge([behind(by)], Limits())
    assert (verdict.status, verdict.borderline) == (status, borderline)


def test_the_mean_of_the_seeds_decides():
    assert judge([behind(0.014), behind(0.002), behind(0.005)], Limits()).status == "passed"
    assert judge([behind(0.014), behind(0.012), behind(0.009)], Limits()).status == "failed"


@pytest.mark.parametrize(
    "losses",
    [
        [1.0] * 7,
        [1.0, 0.9999, 0.9998, 0.9997, 0.9996, 0.9995, 0.9994],
        [1.0, 0.97, 1.03, 0.98, 1.02, 0.97, 1.01],
    ],
    ids=["flat", "hardly", "wobble"],
)
def test_without_clear_learning_even_an_identical_run_is_inconclusive(losses):
    assert judge([behind(0.0, losses)], Limits()).status == "inconclusive"


def test_a_lucky_seed_cannot_carry_a_pass():
    assert judge([behind(-0.26), behind(0.1), behind(0.12)], Limits()).status == "inconclusive"
    assert judge([behind(-0.26), behind(-0.2), behind(-0.1)], Limits()).status == "passed"


def test_a_loss_that_falls_only_because_statistics_settle_is_no_learning():
    assert learns(run(FP32))
    assert not learns(run(FP32, weights_moved=False))


def test_runs_that_did_not_share_their_data_prove_nothing():
    verdict = judge([behind(0.0, fingerprint="other")], Limits())
    assert (verdict.status, verdict.reason) == ("inconclusive", "runs are not repeatable")


def test_noisy_kernels_make_a_pass_inconclusive_but_not_a_gross_failure():
    assert judge([behind(0.001)], Limits(noise=0.03)).status == "inconclusive"
    assert judge([behind(0.2)], Limits(noise=0.03)).status == "failed"


@pytest.mark.parametrize(
    ("samples", "metric", "status"),
    [(1000, 0.88, "failed"), (20, 0.85, "passed"), (20, 0.8, "failed")],
)
def test_the_metric_may_drop_by_its_tolerance_or_by_one_sample(samples, metric, status):
    pair = Pair(run(FP32, metric=metric), run(FP32, metric=0.9, validation_samples=samples))
    assert judge([pair], Limits()).status == status


def test_validation_in_the_recipes_own_precision_has_a_looser_limit():
    assert judge([behind(0.0, own_validation=1.02)], Limits()).status == "passed"
    assert judge([behind(0.0, own_validation=1.05)], Limits()).status == "failed"


def test_half_weights_are_held_to_the_final_loss_too():
    pair = behind(0.008, [2.0, 1.0, 0.5, 0.2, 0.1, 0.07, 0.05])
    assert judge([pair], Limits()).status == "passed"
    assert judge([pair], Limits(hold_final_loss=True)).reason == "final loss 0.058 against 0.05"


def test_a_huge_first_loss_does_not_hide_a_far_worse_last_one():
    pair = behind(1.0, [404.0, 4.0, 0.1, 0.07, 0.06, 0.06, 0.06])
    assert gap(*pair) < 0.01
    assert judge([pair], Limits()).status == "failed"
    assert (
        judge([behind(0.002, [2.0, 1.0, 0.3, 0.1, 0.01, 0.002, 0.001])], Limits()).status
        == "passed"
    )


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
@given(falls, excesses, st.floats(1e-9, 1e9), st.floats(-15, 0))
def test_the_gap_ignores_the_scale_and_offset_of_the_loss(falls, excesses, factor, offset):
    own, reference = curves(falls, excesses)
    moved = [run([factor * (loss + offset) for loss in losses]) for losses in (own, reference)]
    assert gap(*moved) == pytest.approx(gap(run(own), run(reference)), abs=1e-6)


@seeded
@given(falls, excesses, st.floats(0, 1))
def test_a_worse_run_never_passes_where_a_better_one_fails(falls, excesses, worse_by):
    own, reference = curves(falls, excesses)
    worse = [own[0], *(loss + worse_by for loss in own[1:])]
    statuses = [
        judge([Pair(run(losses), run(reference))], Limits()).status for losses in (own, worse)
    ]
    assert statuses != ["failed", "passed"]


@seeded
@given(falls, excesses, st.sampled_from(["non-finite", "collapse", "headroom", "crash", "behind"]))
def test_a_fault_on_any_seed_fails(falls, excesses, kind):
    own, reference = curves(falls, excesses)
    faulty = Pair(run(own, fault=Fault(kind=kind, summary="it broke")), run(reference))
    assert judge([behind(-0.1), faulty], Limits()).status == "failed"


@seeded
@given(falls, st.lists(st.floats(0, 0.5), min_size=6, max_size=6), st.integers(2, 6))
def test_a_pruned_run_would_have_failed_unless_it_overtook_fp32(falls, excesses, points):
    own, reference = curves(falls, excesses)
    pruned = clearly_behind(run(own[: points + 1]), run(reference), 0.01)
    status = judge([Pair(run(own), run(reference))], Limits()).status
    assert (pruned, status) != (True, "passed")
