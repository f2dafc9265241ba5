"""The example notebook in a real kernel, with cells added that check on it."""

import json
import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

ROOT = Path(__file__).parents[2]

BEFORE = """
import copy, random
import numpy as np

def callers_state():
    return {
        "weights": {k: (v.dtype, v.tolist()) for k, v in model.state_dict().items()},
        "modules": [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()],
        "gradients": [p.grad for p in model.parameters()],
        "generators": (
            torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ),
        "switches": (
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32,
            torch.get_num_threads(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"),
            torch.get_default_dtype(), torch.cuda.is_initialized(), torch.Tensor.cuda,
        ),
    }

model.eval()
torch.backends.cuda.matmul.allow_tf32 = True
before = callers_state()
"""
AFTER = """
after = callers_state()
print([name for name in before if before[name] != after[name]], result.status)
"""
WITH_LOADER_WORKERS = """
import dataclasses
options = dict(target="t4", precision="fp16-mixed", steps=6, progress=False, out="other")
loader = DataLoader(clusters(512), 64, True, collate_fn=collate, num_workers=1, timeout=60)
autoprec.tune(dataclasses.replace(workload, train_data=lambda: loader), **options).status
"""
MISTAKE = """def broken(model, batch):
    return batch.no_such_field
try:
    autoprec.tune(dataclasses.replace(workload, compute_loss=broken), **options)
except autoprec.AutoprecError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each cell showed, by its id and then by stream."""
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    cell = nbformat.v4.new_code_cell
    at = [one.id for one in notebook.cells].index("tune")
    notebook.cells[at : at + 1] = [cell(BEFORE), notebook.cells[at], cell(AFTER, id="after")]
    notebook.cells[at + 3 : at + 3] = [
        cell(WITH_LOADER_WORKERS, id="workers"),
        cell(MISTAKE, id="mistake"),
    ]

    # The kernel must be this interpreter, whichever others the machine has registered.
    kernel = folder / "kernels" / "under-test" / "kernel.json"
    kernel.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": argv, "display_name": "test", "language": "python"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(folder))
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        client = nbclient.NotebookClient(notebook, kernel_name="under-test", timeout=300)
        client.create_kernel_manager().ip = "127.0.0.1"
        client.execute(cwd=str(folder))

    shown = {one.id: {"stdout": "", "stderr": "", "value": ""} for one in notebook.cells}
    for one in notebook.cells:
        for output in one.get("outputs", []):
            text = output.get("text") or output.data["text/plain"]
            shown[one.id][output.get("name", "value")] += text
    return shown


def test_progress_and_the_table_show_in_the_cell(outputs):
    assert "\rclusters: fp32 reference" in outputs["tune"]["stderr"]
    assert "Still, fp16-mixed" in outputs["tune"]["stdout"]  # so small a model gains nothing
    assert "recommended" in outputs["tune"]["stdout"]


def test_the_callers_model_generators_and_switches_are_untouched(outputs):
    assert outputs["after"]["stdout"] == "[] recommended\n"


def test_the_recipe_trains_the_callers_model(outputs):
    assert float(outputs["train"]["stdout"].split()[-1]) < 1


def test_a_cells_class_comes_back_from_a_loaders_workers(outputs):
    assert outputs["workers"]["value"] == "'recommended'"


def test_a_mistake_names_its_line_in_the_cell(outputs):
    message = outputs["mistake"]["stdout"]
    assert message.startswith("<your code>:2: compute_loss() raised AttributeError")
    assert "in broken()" in message
