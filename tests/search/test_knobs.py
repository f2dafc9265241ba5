"""A knob that is in the table is known to the options, the search, the table and the code."""

import pytest

from autoprec import Recipe
from autoprec.jobs.options import Method
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import KNOBS
from autoprec.reporting.snippets import render, snippet
from autoprec.search.study import Study

PLAIN = Recipe(precision="fp16-mixed")


def test_every_key_of_a_recipe_but_its_mode_is_a_knob():
    assert list(KNOBS) == [name for name in Recipe.model_fields if name != "precision"]


@pytest.mark.parametrize("name", KNOBS)
def test_a_knob_can_be_pinned_sampled_and_shown(name):
    assert Method(pin=[name, KNOBS[name].alias or name]).pin == (name, name)
    plain = Recipe(precision=next(filter(KNOBS[name].applies, (PLAIN.precision, *Mode))))
    study = Study(None, [plain], seed=0, steps=60)
    sampled = [study.explore([plain], [name], ["head"]).recipe for _ in range(8)]
    turned = next(recipe for recipe in sampled if recipe != plain)
    assert turned.differences(plain) == [name]
    assert Recipe(**turned.to_dict()) == turned
    assert turned.describe(name) != plain.describe(name)
    assert snippet(turned, "torch") != snippet(plain, "torch")


def test_printed_code_names_a_knob_that_its_templates_do_not_know(monkeypatch):
    monkeypatch.setattr(render, "_knobs_in_templates", set)
    assert snippet(Recipe(amsgrad=True), "torch").startswith("# This code leaves out amsgrad")
