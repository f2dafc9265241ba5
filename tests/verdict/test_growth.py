import pytest

from autoprec.recipes.formats import FP16
from autoprec.verdict.growth import PeakHistory


def history(steps, **peak_at):
    found = PeakHistory(FP16.largest)
    for step in range(1, steps + 1):
        found.record(step, {module: peak(step) for module, peak in peak_at.items()}, {})
    return found


def test_a_settled_model_needs_no_longer_soak():
    assert not history(60, a=lambda step: 10 - 5 / step).warrants_longer_run(first_checkpoint=True)


def test_slow_growth_earns_one_doubling_only():
    slow = history(120, a=lambda step: step**0.5)
    assert slow.warrants_longer_run(first_checkpoint=True)
    assert not slow.warrants_longer_run(first_checkpoint=False)


def test_a_large_steady_value_does_not_hide_a_small_one_that_grows():
    found = history(120, steady=lambda step: 9000, growing=lambda step: (step / 30) ** 3)
    assert found.growth()["growing"] == pytest.approx(8, rel=0.2)
    assert found.warrants_longer_run(first_checkpoint=False)


def test_even_slow_growth_matters_near_the_limit():
    assert history(120, a=lambda step: 100 * step).heading_for_overflow() == ["a"]
    assert history(120, a=lambda step: step).heading_for_overflow() == []


def test_one_outlying_batch_is_no_trend():
    assert history(120, a=lambda step: 5000 if step == 100 else 5).heading_for_overflow() == []


def test_slow_exponential_growth_is_followed():
    assert history(120, a=lambda step: 1.01**step).warrants_longer_run(first_checkpoint=False)


@pytest.mark.parametrize(
    ("depth", "peak"), [(lambda step: 1e4, 1), (lambda step: 2000 + step**2, 16400)]
)
def test_negative_values_count_if_they_move_but_not_if_they_are_a_mask(depth, peak):
    found = PeakHistory(FP16.largest)
    for step in range(1, 121):
        found.record(step, {"a": 1}, {"a": depth(step)})
    assert found.peaks == {"a": peak}
