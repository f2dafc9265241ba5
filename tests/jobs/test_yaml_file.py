import tracemalloc
import unicodedata

import pytest

from autoprec.core.errors import AutoprecError
from autoprec.jobs.baseline import load_recipe
from autoprec.jobs.options import Options
from autoprec.jobs.yaml_file import MAX_BYTES, YamlFile
from autoprec.recipes.loss_scaling import LossScale
from autoprec.recipes.recipe import Recipe

CLEAN = """\
precision: fp16-mixed
keep_fp32: [décodeur.0, 1.10, no]
loss_scale:
  init: 4096
  dynamic: false
eps: 1.0e-08
"""
MEANT = Recipe(
    precision="fp16-mixed",
    keep_fp32=("décodeur.0", "1.10", "no"),
    loss_scale=LossScale(init=4096, dynamic=False),
    eps=1e-8,
)


@pytest.fixture
def write(project):
    def write(content):
        path = project / "r.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no-final-newline": CLEAN.rstrip(),
    "trailing-tabs": CLEAN.replace("\n", " \t\n"),
    "no-break-spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "split-accents": unicodedata.normalize("NFD", CLEAN),
    "code-fence": f"```yaml\n{CLEAN}```\n",
    "document-markers": f"---\n{CLEAN}...\n",
    "bare-exponent": CLEAN.replace("1.0e-08", "1e-8"),
    "quoted-number": CLEAN.replace("4096", '"4096"'),
    "lightning-name": CLEAN.replace("fp16-mixed", "16-MIXED"),
    "key-spelling": CLEAN.replace("keep_fp32", "Keep-FP32"),
    "boolean-word": CLEAN.replace("false", "No"),
    "python-none": CLEAN + "clip_norm: None\n",
    "merge": CLEAN.replace("  init: 4096", "  <<: {init: 4096, dynamic: true}"),
}


@pytest.mark.parametrize("form", SAME)
def test_reads_as_the_clean_form(write, form):
    assert load_recipe(write(SAME[form])) == MEANT


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("tolerance: 1%", 0.01),
        ("tolerance: .7 %", 0.007),
        ("tolerance: 2\N{FULLWIDTH PERCENT SIGN}", 0.02),
        ("objective: \N{FULLWIDTH LATIN CAPITAL LETTER M}emory", "memory"),
        ("budget: 90", 90),
        ("budget: 1.5 Minutes", 90),
        ("budget: 1h 30m 5s", 5405),
        ("seed: 010", 10),
        ("pin: LR", ("lr_scale",)),
    ],
)
def test_options_as_people_type_them(write, line, value):
    assert getattr(YamlFile(write(line)).validate(Options), line.split(":")[0]) == value


@pytest.mark.parametrize(
    "line", ["budget: 1h30", "budget: 1:30", "budget: 10ms", "tolerance: 1", "steps: 1,200"]
)
def test_an_ambiguous_value_is_not_guessed(write, line):
    key, value = line.split(": ")
    with pytest.raises(AutoprecError, match=rf"^r\.yaml:2: {key}.*{value}"):
        YamlFile(write(f"seed: 1\n{line}\n")).validate(Options)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (CLEAN.replace("keep_fp32", "kep_fp32"), 2, "'kep_fp32' (did you mean 'keep_fp32'?)"),
        (CLEAN.replace("dynamic", "dinamic"), 5, "'loss_scale.dinamic' (did you mean 'dynamic'?)"),
        (CLEAN + "EPS: 1\n", 7, "'EPS' is repeated (first on line 6)"),
        (CLEAN + "<<<<<<< HEAD\namsgrad: no\n=======\n>>>>>>> b\n", 7, "merge conflict"),
        (CLEAN.replace("  init", "\tinit"), 4, "a tab"),
        (CLEAN.replace("1.0e-08", "-1"), 6, "eps should be greater than 0"),
        (CLEAN.replace("1.0e-08", "nan"), 6, "eps should be a finite number"),
        (CLEAN.replace(" 4096", ""), 4, "'loss_scale.init' has no value"),
        (CLEAN.replace("mixed", "mixd"), 1, "did you mean 'fp16-mixed'?"),
        (CLEAN.replace("eps: ", "eps:") + "\n\namsgrad: no\n", 6, "expected 'key: value'"),
        (CLEAN.replace("no]", "no"), 3, "starts on line 2"),
        (CLEAN.replace("1.10", "'1.10"), 2, "never closed"),
        (CLEAN.replace("1.10", r'"C:\data"'), 2, "write paths with /"),
        (CLEAN.replace("1.10", r'"\UFFFFFFFF"'), 2, "a bad escape"),
        (CLEAN.encode("latin-1"), 2, "not UTF-8"),
        (CLEAN + "\0\0", 7, "special characters"),
        (f"```yaml\n{CLEAN}epps: 1\n```\n", 8, "unknown key 'epps'"),
        (CLEAN + "---\neps: 1\n", 7, "single document"),
        ("# nothing\n", 1, "empty"),
        ("- eps: 1\n", 1, "expected 'key: value'"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_refusal_names_the_file_line_and_cause(write, content, line, cause):
    with pytest.raises(AutoprecError, match=rf"^r\.yaml:{line}: ") as refusal:
        load_recipe(write(content))
    assert cause in str(refusal.value)


def test_a_key_from_another_level_is_not_offered_as_its_own_correction(write):
    with pytest.raises(AutoprecError, match=r"unknown key 'growth_interval'$"):
        load_recipe(write(CLEAN + "growth_interval: 100\n"))


def test_a_python_tag_is_refused_and_not_run(write, project):
    with pytest.raises(AutoprecError, match=r"r\.yaml:1: the tag .*os\.mkdir is not allowed"):
        YamlFile(write("eps: !!python/object/apply:os.mkdir [made]\n"))
    assert not (project / "made").exists()


def test_the_size_limit_is_exact(write):
    padded = (CLEAN + "#").encode().ljust(MAX_BYTES, b"x")
    assert load_recipe(write(padded)) == MEANT
    with pytest.raises(AutoprecError, match=r"r\.yaml:1: .*limit of 256 KiB"):
        load_recipe(write(padded + b"x"))


def laughs(level):
    return "a0: &a0 {x: y}\n" + "".join(
        f"a{n}: &a{n} {level(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 10)
    )


EXCESSIVE = {
    "lists": (laughs("[{}]".format), "20,000 values"),
    "merges": (laughs("{{<<: [{}]}}".format), "20,000 values"),
    "long-text": (f"a: &a {'x' * 9000}\nb: [{'*a, ' * 200}]", "1,048,576 characters"),
    "cycle": ("a: &a [*a]", "nested more than 20 deep"),
    "depth": ("a: " + "{b: " * 5000, "nested more than 20 deep"),
}


@pytest.mark.parametrize("kind", EXCESSIVE)
def test_expansion_is_refused_before_it_takes_memory(write, kind):
    content, cause = EXCESSIVE[kind]
    tracemalloc.start()
    try:
        with pytest.raises(AutoprecError, match=rf"^r\.yaml:\d+: .*{cause}"):
            YamlFile(write(content))
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def test_a_missing_file_is_named(project):
    with pytest.raises(AutoprecError, match=r"cannot read gone\.yaml: No such file"):
        YamlFile(project / "gone.yaml")
