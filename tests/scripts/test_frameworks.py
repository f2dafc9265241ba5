"""The real Trainer, Accelerate and Lightning, each asked for fp16 on a GPU that is not there.

Each script imports its framework before torch, so autoprec is hooked in from inside that import.
"""

import sys
import textwrap

import pytest

PARTS = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
labels = torch.randint(4, (2048,))
features = 0.6 * torch.randn(4, 16)[labels] + torch.randn(2048, 16)
rows = [{"x": x, "labels": y} for x, y in zip(features, labels)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, x, labels):
        logits = self.head(F.gelu(self.norm(self.stem(1e5 * x))))
        return {"loss": F.cross_entropy(logits, labels)}
"""
MODULE = """
class Module(L.LightningModule):
    def __init__(self, lr: float = 1e-3):
        super().__init__()
        self.net, self.lr = Net(), lr

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def train_dataloader(self):
        return DataLoader(rows, 32)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

"""
FIT = MODULE + "L.Trainer(accelerator='gpu', precision='16-mixed', max_epochs=2).fit(Module())"
SCRIPTS = {
    "accelerate": (
        "from accelerate import Accelerator",
        """
        accelerator, model = Accelerator(mixed_precision="fp16"), Net()
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.Adam(model.parameters(), 5e-3), DataLoader(rows, 32)
        )
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        """,
    ),
    "transformers": (
        "from transformers import Trainer, TrainingArguments",
        """
        settings = TrainingArguments("out", learning_rate=5e-3, fp16=True, save_steps=10)
        Trainer(Net(), settings, train_dataset=rows).train()
        """,
    ),
    "lightning": ("import lightning as L", FIT),
    "pytorch_lightning": ("import pytorch_lightning as L", FIT),
    "LightningCLI": (
        "from lightning.pytorch.cli import LightningCLI\nimport lightning as L",
        MODULE + "LightningCLI(Module, args=['fit', '--trainer.precision=16-mixed'])",
    ),
}


@pytest.mark.parametrize(
    ("name", "needs", "stem"),
    [
        ("accelerate", "accelerate", "stem"),
        ("transformers", "transformers", "stem"),
        ("lightning", "lightning", "net.stem"),
        ("pytorch_lightning", "pytorch_lightning", "net.stem"),
        ("LightningCLI", "jsonargparse", "net.stem"),
    ],
)
@pytest.mark.slow
def test_a_framework_s_own_fp16_is_noted_and_repaired(project, tune, name, needs, stem):
    pytest.importorskip(needs)
    imports, body = SCRIPTS[name]
    (project / "train.py").write_text("\n".join([imports, PARTS, textwrap.dedent(body)]))
    result = tune([sys.executable, "train.py"])

    assert (result.status, result.recipe.keep_fp32) == ("recommended", (stem,))
    assert result.findings[0].source.startswith("train.py:")
    assert [row.precision for row in result.candidates if row.today] == ["fp16-mixed"]
    assert {path.name for path in project.iterdir()} == {"train.py", "reports"}


def test_a_script_still_reads_the_precision_that_it_asked_a_framework_for(script, run):
    pytest.importorskip("accelerate")
    loop = """
    from accelerate import Accelerator
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    print(accelerator.mixed_precision, accelerator.state.mixed_precision, accelerator.native_amp)
    """
    assert run({"precision": "bf16-mixed"}, script(loop)).stdout == "bf16 bf16 False\n"


@pytest.mark.slow
def test_lightning_keeps_its_plugin_for_quantising(script, run):
    for name in ("lightning", "bitsandbytes"):
        pytest.importorskip(name)
    loop = """
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import BitsandbytesPrecision
    from unittest.mock import patch
    asks_for_a_gpu = "lightning.fabric.connector._Connector._check_and_init_precision"
    with patch(asks_for_a_gpu, lambda connector: connector._precision_instance):
        fabric = Fabric(accelerator="cpu", plugins=BitsandbytesPrecision("nf4"))
    print(type(fabric.strategy.precision).__name__)
    """
    assert run({"precision": "bf16-mixed"}, script(loop)).stdout == "BitsandbytesPrecision\n"
