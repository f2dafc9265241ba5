"""Three frameworks' models go through `tune`, then train in their own framework with the recipe.

    python benchmarks/frameworks.py [lightning] [transformers] [timm]

With dropout off and a loss scale that skips nothing, the first ten losses must be within 1e-3
(relative) of a plain `autoprec.apply` loop, and the dtypes seen in forward must be the recipe's.
Both sides use the CPU's own fp16 arithmetic. Needs lightning, transformers, peft, timm and
scikit-learn, and downloads distilgpt2 and resnet18. Exits 1 on a miss.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch
from tabulate import tabulate
from torch import nn

import autoprec
from autoprec.frontends.model_file.loading import import_workload
from autoprec.jobs.baseline import load_baseline, save_baseline

EXAMPLES = Path(__file__).parents[1] / "examples"
STEPS, TOLERANCE = 10, 1e-3
# Without fp16 units, a CPU takes a third of a second per token for distilgpt2's backward pass.
TOKENS = 8


@dataclass
class Record:
    """One training run."""

    losses: list[float] = field(default_factory=list)
    dtypes: dict[str, set[torch.dtype]] = field(default_factory=dict)
    """Of each matmul or convolution layer's outputs."""
    skipped: int = 0

    def fresh_model(self, workload):
        torch.manual_seed(0)
        model = workload.build_model().train()
        for name, module in model.named_modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            has_matrix = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
            if has_matrix and not isinstance(module, nn.Embedding):
                seen = self.dtypes[name] = set()
                module.register_forward_hook(lambda _, __, out, seen=seen: seen.add(out.dtype))
        return model

    def kept(self, loss):
        self.losses.append(loss.item())
        return loss


def first_batches(workload):
    torch.manual_seed(0)
    data = workload.train_data()
    if hasattr(data, "train_dataloader"):
        data.setup("fit")
        data = data.train_dataloader()
    batches = list(islice(data, STEPS))
    if isinstance(batches[0], Mapping):
        return [{key: batch[key][:, :TOKENS] for key in batch} for batch in batches]
    return batches


def plain_loop(workload, recipe, batches):
    record, scheduler = Record(), None
    model = record.fresh_model(workload)
    if workload.build_optimizer:
        optimizer = workload.build_optimizer(model)
        compute_loss = workload.compute_loss or (lambda model, batch: model(**batch).loss)
    else:
        model.trainer = SimpleNamespace(estimated_stepping_batches=STEPS)
        model.log = lambda *args, **kwargs: None
        [optimizer], [config] = model.configure_optimizers()
        scheduler = config["scheduler"]

        def compute_loss(model, batch):
            return model.training_step(batch, 0)

    precision = autoprec.apply(recipe, model, optimizer, scheduler=scheduler)
    for batch in batches:
        with precision.autocast():
            loss = record.kept(compute_loss(model, precision.cast(batch)))
        precision.backward(loss)
        record.skipped += not precision.step()
    return record


def in_lightning(workload, baseline, batches):
    import lightning

    from autoprec.integrations.lightning import RecipePrecision

    record = Record()

    class Keep(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            record.kept(outputs["loss"])

    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[RecipePrecision(autoprec.load_recipe(baseline))],
        callbacks=[Keep()],
        max_steps=STEPS,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(record.fresh_model(workload), loader)
    return record


def in_transformers(workload, baseline, batches):
    from transformers import Trainer, TrainingArguments

    from autoprec.integrations.transformers import with_recipe

    record = Record()
    model = record.fresh_model(workload)
    model.register_forward_hook(lambda _, __, output: record.losses.append(output.loss.item()))
    arguments = TrainingArguments(
        output_dir=baseline.parent / "trainer",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=len(batches[0]["input_ids"]),
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{key: b[key][row] for key in b} for b in batches for row in range(len(b["input_ids"]))]
    optimizers = (workload.build_optimizer(model), None)
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
    with_recipe(trainer, autoprec.load_recipe(baseline)).train()
    return record


def in_printed_loop(workload, baseline, batches):
    record = Record()
    model = record.fresh_model(workload)
    command = [sys.executable, "-m", "autoprec", "show", str(baseline), "--for", "torch"]
    printed = subprocess.run([*command, "--json"], check=True, capture_output=True).stdout
    names = {
        "model": model,
        "optimizer": workload.build_optimizer(model),
        "scheduler": SimpleNamespace(step=lambda: None),
        "device": torch.device("cpu"),
        "data": batches,
        "compute_loss": lambda model, batch: record.kept(workload.compute_loss(model, batch)),
    }
    exec(json.loads(printed)["code"], names)
    return record


CASES = {
    "lightning": ("lightning_cnn.py", in_lightning),
    "transformers": ("lora_gpt2.py", in_transformers),
    "timm": ("timm_resnet.py", in_printed_loop),
}


def expected_dtype(recipe, layer):
    kept = any(layer == name or layer.startswith(f"{name}.") for name in recipe.keep_fp32)
    return torch.float32 if kept else torch.float16


def measure(name, folder):
    file, in_framework = CASES[name]
    started = time.monotonic()
    result = autoprec.tune(
        EXAMPLES / file, target="t4", precision="fp16-mixed", steps=12, out=folder
    )
    row = {"model": file, "tune": result.status, "seconds": round(time.monotonic() - started)}
    if result.recipe is None:
        return row | {"verdict": f"MISS: {result.summary}"}
    workload, recipe = import_workload(EXAMPLES / file), result.recipe
    batches = first_batches(workload)
    baseline = folder / "baseline.yaml"
    while (plain := plain_loop(workload, recipe, batches)).skipped and recipe.loss_scale.init > 1:
        lower = recipe.loss_scale.replace(init=recipe.loss_scale.init / 2 ** (plain.skipped + 1))
        recipe = recipe.replace(loss_scale=lower)
        save_baseline(load_baseline(baseline).replace(recipe=recipe), baseline)
    own = in_framework(workload, baseline, batches)
    worst = max(abs(a - b) / abs(b) for a, b in zip(own.losses, plain.losses, strict=True))
    right = sum(seen == {expected_dtype(recipe, layer)} for layer, seen in own.dtypes.items())
    met = worst <= TOLERANCE and right == len(own.dtypes) > 0 and not plain.skipped
    return row | {
        "gap": f"{result.evidence.gap:.2%}",
        "scale (tuned)": f"{recipe.loss_scale.init:g} ({result.recipe.loss_scale.init:g})",
        "losses": f"{own.losses[0]:.3f} to {own.losses[-1]:.3f}",
        "largest difference": f"{worst:.1e}",
        "layers in the recipe's dtype": f"{right} of {len(own.dtypes)}",
        "verdict": "met" if met else "MISS",
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for name in sys.argv[1:] or CASES:
            rows.append(measure(name, Path(folder, name)))
            print(rows[-1], file=sys.stderr)
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))
    print(f"torch {torch.__version__}, {autoprec.probe(device='cpu').name}")
    sys.exit(any(row["verdict"] != "met" for row in rows))


if __name__ == "__main__":
    main()
