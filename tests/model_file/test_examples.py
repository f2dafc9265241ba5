from pathlib import Path

import pytest

import autoprec

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "needs", "note"),
    [
        ("lightning_cnn.py", ["lightning", "sklearn"], "is 'val_loss' from validation_step()"),
        pytest.param("lora_gpt2.py", ["peft"], "loads with float16", marks=pytest.mark.download),
    ],
)
def test_an_example_tunes_as_its_docstring_says(project, name, needs, note):
    for package in needs:
        pytest.importorskip(package)
    options = {"target": "t4", "precision": "fp16-mixed", "steps": 12}
    result = autoprec.tune(EXAMPLES / name, progress=False, **options)
    assert result.status == "recommended"
    assert note in "\n".join(result.notes)
