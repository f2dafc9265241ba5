"""A knob that is in the table is known to the options, the search, the table and the code."""

from dataclasses import replace

import pytest

import autoprec
from autoprec import Recipe
from autoprec.core.knobs import Effect
from autoprec.core.options import Method
from autoprec.core.recipe import KNOBS
from autoprec.reporting.snippets import render, snippet
from autoprec.tuning.study import Study

PLAIN = Recipe(precision="fp16-mixed")


def test_every_key_of_a_recipe_but_its_mode_is_a_knob():
    assert list(KNOBS) == [name for name in Recipe.model_fields if name != "precision"]


@pytest.mark.parametrize("name", KNOBS)
def test_a_knob_can_be_pinned_sampled_and_shown(name):
    assert Method(pin=[name, KNOBS[name].alias or name]).pin == (name, name)
    study = Study(None, [PLAIN], seed=0, steps=60)
    sampled = [study.explore([PLAIN], [name], ["head"]).recipe for _ in range(8)]
    turned = next(recipe for recipe in sampled if recipe != PLAIN)
    assert turned.differences(PLAIN) == [name]
    assert Recipe(**turned.to_dict()) == turned
    assert turned.describe(name) != PLAIN.describe(name)
    assert snippet(turned, "torch") != snippet(PLAIN, "torch")


def test_printed_code_names_a_knob_that_its_templates_do_not_know(monkeypatch):
    monkeypatch.setattr(render, "_KNOBS_IN_TEMPLATES", set())
    assert snippet(Recipe(amsgrad=True), "torch").startswith("# This code leaves out amsgrad")


def test_a_speed_switch_is_ranked_beside_each_mode_and_kept_only_if_it_gains(
    model_file, monkeypatch
):
    # amsgrad stands in for a speed switch that gains nothing.
    monkeypatch.setitem(KNOBS, "amsgrad", replace(KNOBS["amsgrad"], effect=Effect.SPEED))
    options = {"target": "t4", "precision": "fp16-mixed", "steps": 12, "progress": False}
    result = autoprec.tune(model_file(), **options)
    assert [
        (row.precision, row.changes, row.status == "recommended") for row in result.candidates
    ] == [
        ("fp32", (), False),
        ("fp32", ("amsgrad",), False),
        ("fp16-mixed", (), True),
        ("fp16-mixed", ("amsgrad",), False),
    ]
    assert result.candidates[3].performance.step_ms > result.candidates[2].performance.step_ms
