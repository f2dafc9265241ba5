import doctest
import inspect

import numpy as np
import pytest
import torch

import autoprec
from autoprec.jobs.options import Method, Options

DOCUMENTED = [
    "tune",
    "check",
    "load_recipe",
    "diagnose",
    "estimate",
    "probe",
    "apply",
    "Recipe",
    "Workload",
]


def test_the_examples_in_the_docstrings_run(model_file):
    model_file()
    for name in DOCUMENTED:  # in this order, since some read the baseline that tune saves
        names = {"autoprec": autoprec, "torch": torch, "Recipe": autoprec.Recipe}
        docstring = inspect.getdoc(getattr(autoprec, name))
        examples = doctest.DocTestParser().get_doctest(docstring, names, name, None, None)
        outcome = doctest.DocTestRunner(verbose=False).run(examples)
        assert (name, outcome.failed, outcome.attempted > 0) == (name, 0, True)


def test_every_option_is_a_typed_and_documented_keyword():
    assert Options.model_fields.keys() <= inspect.signature(autoprec.tune).parameters.keys()
    assert [
        name for name in Options.model_fields if f" {name}: " not in autoprec.tune.__doc__
    ] == []
    where = Options.model_fields.keys() - Method.model_fields.keys() - {"out"}
    assert where <= inspect.signature(autoprec.check).parameters.keys()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: autoprec.tune("model.py", stepz=3), "did you mean 'steps'"),
        (lambda: autoprec.tune("model.py", tolerance=np.float64(2)), "not between 0 and 1"),
        (lambda: autoprec.check(["reports/model-t4"]), "not a list"),
    ],
)
def test_a_bad_argument_is_named(call, cause):
    with pytest.raises(autoprec.AutoprecError, match=cause):
        call()


@pytest.mark.slow
def test_verbose_logs_each_decision_in_order_and_keeps_stdout_clean(cases, command):
    flags = ["--target", "t4", "--precision", "fp16-mixed", "--steps", 12, "--json", "--verbose"]
    done = command("tune", cases / "ticket_router.py", *flags)
    assert done.json["status"] == "recommended"
    pytest.LineMatcher(done.stderr.splitlines()).fnmatch_lines(
        [
            "autoprec: worth trying: fp16-mixed",
            "autoprec: fp16-mixed, seed 0: failed (RuntimeError at step 1)",
            "autoprec: fp16-mixed: found overflow (*module attention*",
            "autoprec: fp16-mixed: repairing with keep_fp32",
            "autoprec: fp16-mixed, 1 fp32 module, seed 0: passed*",
            "autoprec: fp16-mixed, 1 fp32 module*, soak on seed 1: finite*",
            "autoprec: the answer is fp16-mixed",
        ]
    )
