"""How many seeds a miss gets, and which of them decides."""

import pytest

from autoprec import Recipe
from autoprec.search.tester import RecipeResult, RecipeTester
from autoprec.verdict.judge import Verdict
from autoprec.verdict.measures import Comparison, Measure, Pair
from autoprec.verdict.runs import Run

MISSES = {"behind": Measure.BEHIND, "lag": Measure.LAG, "gradients": Measure.GRADIENTS}


def result(outcome, seed):
    missed = outcome in MISSES
    found = Comparison(
        measure=MISSES.get(outcome, Measure.BEHIND),
        value=2 * missed,
        limit=1,
        scatter=0,
        complaint="",
    )
    verdict = Verdict(status="failed" if missed else "passed", reason=outcome, comparisons=[found])
    run = Run(recipe=Recipe(), seed=seed)
    return RecipeResult(Recipe(), verdict, Pair(run, run))


@pytest.mark.parametrize(
    ("outcomes", "failed"),
    [
        ("pass", False),
        ("gradients", True),
        ("behind behind", True),
        ("behind gradients", True),
        ("behind pass pass", False),
        ("behind pass behind", True),
        ("lag pass", False),
        ("lag lag pass", False),
        ("lag lag lag", True),
        ("lag behind lag", True),
    ],
)
def test_chance_is_outvoted_and_no_seed_is_run_in_vain(monkeypatch, outcomes, failed):
    left = outcomes.split()
    monkeypatch.setattr(
        RecipeTester, "_test_on", lambda _, recipe, seed, steps: result(left.pop(0), seed)
    )
    decided = RecipeTester(None, Recipe()).test(Recipe(), seed=0, steps=60)
    assert (decided.failed, left) == (failed, [])
    assert len({run.seed for run in decided.runs}) == len(outcomes.split())
