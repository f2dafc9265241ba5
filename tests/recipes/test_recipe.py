import pytest

from autoprec import AutoprecError, Recipe
from autoprec.core.records import validate
from autoprec.jobs.options import Options
from autoprec.recipes.recipe import as_recipe


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("32-true", "fp32"),
        ("Apex O0", "fp32"),
        ("16-MIXED", "fp16-mixed"),
        ("fp16", "fp16-mixed"),
        ("BF16", "bf16-mixed"),
        ("o2", "fp16-master"),
        ("16-true", "fp16-true"),
        ("bf16_true", "bf16-true"),
    ],
)
def test_other_names_for_a_mode(name, mode):
    assert as_recipe(name).precision == mode


def test_only_fp16_modes_scale_by_default_and_null_turns_it_off():
    assert Recipe(precision="fp16-true").loss_scale.init == 65536
    assert Recipe(precision="bf16-mixed").loss_scale is None
    assert Recipe(precision="fp16-mixed", loss_scale=None).loss_scale is None


def test_a_lower_starting_scale_is_no_change_but_a_higher_one_is():
    plain = Recipe(precision="fp16-mixed", clip_norm=1.0)
    own = Recipe(clip_norm=1.0)
    assert plain.starting_at(512).changes(own) == []
    assert plain.starting_at(2**30).changes(own) == ["loss_scale"]
    assert plain.replace(eps=1e-6, clip_norm=0.5).changes(own) == ["eps", "clip_norm"]


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"tolerance": "2.5%"}, "tolerance", 0.025),
        ({"budget": "1h30m"}, "budget", 5400),
        ({"budget": "90"}, "budget", 90),
        ({"pin": ["LR", "clip"]}, "pin", ("lr_scale", "clip_norm")),
        ({"objective": "Memory"}, "objective", "memory"),
    ],
)
def test_options_as_people_type_them(given, name, value):
    assert getattr(validate(Options, given), name) == value


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"precision": "fp16-mixd"}, "did you mean 'fp16-mixed'"),
        ({"tolerance": "1"}, "write 0.01 or 1%"),
        ({"tolerance": "nan"}, "finite"),
        ({"budget": "soon"}, "not a length of time"),
        ({"pin": "momentum"}, "not a knob"),
        ({"steps": "3"}, "steps should be greater than or equal to 6"),
        ({"stpes": 10}, "did you mean 'steps'"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(AutoprecError, match=message):
        validate(Options, given)
