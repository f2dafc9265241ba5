import re
import shutil

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from autoprec.core.errors import AutoprecError
from autoprec.core.version import __version__
from autoprec.hardware.devices import Hardware
from autoprec.jobs.baseline import Baseline, Versions, load_baseline, load_recipe, save_baseline
from autoprec.jobs.options import Method
from autoprec.jobs.results import CandidateRow, Evidence, Performance
from autoprec.recipes.loss_scaling import LossScale
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe

COST = Performance(
    speed_source="estimated",
    step_ms=1.5,
    speedup=2.0,
    memory_bytes=4096,
    memory_source="estimated",
    reduced_share=0.75,
)
BASELINE = Baseline(
    format=1,
    model="../../models/net.py",
    recipe=Recipe(precision="fp16-mixed", keep_fp32=("décodeur.0",), eps=1e-6),
    reference=Recipe(),
    options=Method(target="t4"),
    hardware=Hardware(name="Tesla T4", kind="cuda", label="t4", precisions={"fp16": "accelerated"}),
    numerics="emulated",
    evidence=Evidence(
        seeds=3,
        paired_seed=2,
        paired_steps=60,
        soak_steps=120,
        gap=-1.25e-05,
        final_loss=0.25,
        fp32_learns=True,
        fp32_initial_loss=1.5,
        fp32_best_loss=0.25,
        fp32_final_loss=0.25,
        performance=COST,
    ),
    summary="Use fp16-mixed: it passes.",
    candidates=(CandidateRow(precision="fp16-mixed", status="recommended", reason=""),),
    versions=Versions(python="3.10.4", torch="2.9.0", libraries=("timm==1.0",), autoprec="0.1.0"),
)

HOSTILE = (
    *("", " a ", "none", "None", "null", "~", "no", "1.10", "010", "1e3", "1:30", "2024-01-01"),
    *("a: b", "a #b", "- a", "*a", "&a", "!a", "<<", "=", "'", '"', "\\", "{a}", "[a,b]", "%a"),
    *("a\n=======\nb", "a \nb", "a\r\nb", "a\tb", "\0", "\x85", "\u2028", "\ufeff", "a\xa0b"),
    *("```", "e\u0301", "\n\u0303", "\u212b", "编码器.0", "🙂", "long name " * 30),
)
names = st.sampled_from(HOSTILE) | st.text() | st.lists(st.sampled_from(HOSTILE)).map("".join)
positive = st.floats(min_value=0, exclude_min=True, allow_infinity=False)
recipes = st.builds(
    Recipe,
    precision=st.sampled_from(Mode),
    keep_fp32=st.lists(names, max_size=4),
    loss_scale=st.none()
    | st.builds(LossScale, init=positive, dynamic=st.booleans(), growth_interval=st.integers(1)),
    eps=st.none() | positive,
    clip_norm=st.none() | positive,
    lr_scale=positive,
    warmup_steps=st.integers(0),
    amsgrad=st.booleans(),
)
seeded = settings(
    derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def path(project):
    path = project / "reports" / "net-t4" / "baseline.yaml"
    save_baseline(BASELINE, path)
    return path


def edit(path, old, new):
    """Returns the number of the line that was changed."""
    text = path.read_text("utf-8")
    path.write_text(text.replace(old, new, 1), "utf-8")
    return text[: text.index(old)].count("\n") + 1


@seeded
@given(recipes, names)
@example(Recipe(keep_fp32=HOSTILE), "")
def test_a_baseline_comes_back_as_it_was_saved(path, recipe, words):
    baseline = BASELINE.replace(recipe=recipe, summary=words, changes=recipe.keep_fp32)
    save_baseline(baseline, path)
    assert load_baseline(path) == baseline
    assert yaml.safe_load(path.read_text("utf-8"))["recipe"] == recipe.to_dict()


@seeded
@given(recipes)
@example(Recipe(keep_fp32=HOSTILE))
def test_a_recipe_copied_out_of_a_baseline_is_the_same_recipe(path, recipe):
    save_baseline(BASELINE.replace(recipe=recipe), path)
    block = re.search(r"(?ms)^recipe:\n(.*?)^changes:", path.read_text("utf-8"))[1]
    path.write_text(block, "utf-8")
    assert load_recipe(path) == recipe


def test_evidence_is_rounded_and_the_machines_state_is_left_out(path):
    save_baseline(
        BASELINE.replace(
            recipe=Recipe(lr_scale=1 / 3),
            evidence=BASELINE.evidence.replace(final_loss=1 / 3),
            hardware=BASELINE.hardware.replace(device="cuda:3", warnings=("busy",)),
        ),
        path,
    )
    saved = load_baseline(path.parent)
    assert (saved.recipe.lr_scale, saved.evidence.final_loss) == (1 / 3, 0.333333)
    assert saved.hardware == BASELINE.hardware


def test_this_version_of_autoprec_is_not_taken_for_a_truncated_one(path):
    edit(path, "autoprec: 0.1.0", f"autoprec: {__version__}")
    assert load_baseline(path).versions.autoprec == __version__


def test_the_model_is_found_after_a_move_and_with_windows_separators(path, project):
    edit(path, "../../models/net.py", r"..\..\models\net.py")
    moved = project / "dépôt 2"
    shutil.copytree(project / "reports", moved / "reports")
    copy = moved / path.relative_to(project)
    assert load_baseline(copy).source(copy) == moved / "models" / "net.py"


def test_keys_may_be_sorted(path):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text("utf-8"))))
    assert load_baseline(path) == BASELINE


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format: 1", "format: 4\nnew_key: 1", "format 4; upgrade autoprec"),
        ("format: 1", "format: one", "format one; expected 1"),
        ("format: 1", "format: " + "9" * 5000, "expected 1"),
        ("versions:", "verisons:", "did you mean 'versions'?"),
        ("  autoprec:", "  autopec:", "did you mean 'autoprec'?"),
        ("  soak_steps:", "  soak_step:", "did you mean 'soak_steps'?"),
        ("tolerance: 0.01", "tolerance: 5", "for one percent write 0.01 or 1%"),
        ("status: recommended", "status: best", "candidates.status should be"),
        ("../../models/net.py", r'"models\net.py"', "write paths with /"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_edit_is_refused_at_its_line(path, old, new, cause):
    line = edit(path, old, new)
    for load in (load_baseline, load_recipe):
        with pytest.raises(AutoprecError, match=rf"baseline\.yaml:{line}: ") as refusal:
            load(path)
        assert cause in str(refusal.value)


def refuses_as_cut(path, cut):
    path.write_bytes(cut)
    last_line = cut.rstrip().count(b"\n") + 1
    with pytest.raises(AutoprecError, match=rf"\.yaml:{last_line}: .*(truncated|empty)"):
        load_recipe(path)


def test_a_file_cut_after_any_line_is_refused_there(path):
    lines = path.read_bytes().splitlines(keepends=True)
    for count in range(len(lines)):
        refuses_as_cut(path, b"".join(lines[:count]))


def test_a_file_cut_at_any_byte_is_refused_there(path):
    # Keys at their defaults are left out, since the cost grows with the square of the length.
    brief = BASELINE.model_dump(mode="json", exclude_defaults=True)
    whole = yaml.safe_dump(brief, sort_keys=False, allow_unicode=True).encode().rstrip()
    for length in range(len(whole)):
        refuses_as_cut(path, whole[:length])
    path.write_bytes(whole)
    assert load_baseline(path) == BASELINE
