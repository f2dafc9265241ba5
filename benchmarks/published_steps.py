"""The training steps behind published_speedups.csv, built again and counted.

Needs torchvision, timm, transformers and torchao.
"""

import csv
import pickle
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import autoprec
from autoprec.cost.count_step import count_step
from autoprec.cost.op_counts import OpCounts
from autoprec.cost.placeholders import placeholders_in_use, without_weights
from autoprec.emulation.numerics import cuda_numerics
from autoprec.emulation.randomness import paired_randomness
from autoprec.torch_compat.tf32_switches import allow_tf32

OPTIMIZERS = {
    "none": partial(torch.optim.SGD, lr=0.1),  # the least that `autoprec estimate` can be given
    "sgd-plain": partial(torch.optim.SGD, lr=0.1),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adam": torch.optim.AdamW,
    "adam-fused": partial(torch.optim.AdamW, fused=True),
}
BERT_LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
LLAMA3_8B = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}


class Step(NamedTuple):
    model: str
    batch: int
    size: int
    """An image's side, or a sequence's length."""
    mode: str
    channels_last: bool
    compiled: bool
    optimizer: str
    attention: str


class Row(NamedTuple):
    """A step measured on a card, or two that are compared."""

    source: str
    gpu: str
    steps: tuple[Step, ...]
    step_ms: tuple[float, ...]
    """Empty if only the speed-up can be used."""
    speedup: float | None
    """In samples a second, of the last step over the first."""

    def estimated_speedup(self, step_ms: Sequence[float]) -> float:
        first, last = self.steps
        return (last.batch / step_ms[1]) / (first.batch / step_ms[0])


def published_rows() -> list[Row]:
    lines = Path(__file__).with_name("published_speedups.csv").read_text().splitlines()
    return [_row(fields) for fields in csv.DictReader(lines)]


def _row(fields: dict[str, str]) -> Row:
    steps, step_ms = [], []
    for side, batch in (("baseline", fields["batch"]), ("reduced", fields["reduced_batch"])):
        if mode := fields[f"{side}_mode"]:
            knobs = [
                fields[key] in ("both", f"{side}-only") for key in ("channels_last", "compiled")
            ]
            model, size, *rest = (fields[k] for k in ("model", "size", "optimizer", "attention"))
            steps.append(Step(model, int(batch), int(size), mode, *knobs, *rest))
        if throughput := fields[f"{side}_throughput"]:
            step_ms.append(1000 * int(batch) / float(throughput))
    speedup = float(fields["speedup"]) if fields["speedup"] else None
    return Row(fields["source"], fields["gpu"], tuple(steps), tuple(step_ms), speedup)


def counts_of(step: Step, cache: Path | None) -> OpCounts:
    """`cache` is a folder for the counts, which take some seconds each."""
    if cache is None:
        return _count(step)
    path = cache / "_".join(map(str, step)).replace("/", "-").replace(":", "-")
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(_count(step)))
    return pickle.loads(path.read_bytes())


def _count(step: Step) -> OpCounts:
    mode, _, scaling = step.mode.partition("/")
    with without_weights(), cuda_numerics(half=True, tf32=False):
        model, batch = _model(step), _batch(step)
        if mode == "fp8-mixed":
            _convert_to_fp8(model, scaling or "tensorwise")
        optimizer = OPTIMIZERS[step.optimizer](model.parameters())
        allow_tf32(matmul=False, convolution=True)
        applied = {"tf32": "fp32", "fp8-mixed": "bf16-mixed"}.get(mode, mode)
        precision = autoprec.apply(applied, model, optimizer)
        allow_tf32(matmul=mode == "tf32", convolution=True)
        precision.load_state_dict(precision.state_dict())  # spares the update a one-off check

        def forward() -> Tensor:
            with precision.autocast():
                return _loss(model, precision.cast(batch))

        def update() -> None:
            if precision.scaler:
                precision.read()
            precision.update()
            precision.clear()

        def backward(loss: Tensor) -> None:
            precision.scale(loss).backward()

        with paired_randomness(model, "cpu", keep_dtypes=True), placeholders_in_use().counting():
            return count_step(
                *(model, [optimizer], [forward], backward, update),
                batch=batch,
                batch_size=step.batch,
                tf32=True,
                like_cuda=True,
                compiled=step.compiled,
            )


def _model(step: Step) -> nn.Module:
    library, name = step.model.split(":")
    if library == "gpt":
        return Gpt(int(name), step.size, fused_attention=step.attention == "sdpa")
    if library == "hf":
        return _from_transformers(name, step.attention)
    if library == "timm":
        import timm

        timm.layers.set_fused_attn(step.attention != "eager")
        return timm.create_model(name).to(memory_format=_layout(step))
    import torchvision

    return torchvision.models.get_model(name).to(memory_format=_layout(step))


def _from_transformers(name: str, attention: str) -> nn.Module:
    import transformers

    if name == "llama3-8b":
        llama = transformers.LlamaConfig(
            attn_implementation=attention, use_cache=False, **LLAMA3_8B
        )
        return transformers.LlamaForCausalLM(llama)
    sizes = BERT_LARGE if "large" in name else {}
    bert = transformers.BertConfig(attn_implementation=attention, **sizes)
    masked = name.endswith("mlm")
    return (transformers.BertForMaskedLM if masked else transformers.BertForQuestionAnswering)(bert)


def _convert_to_fp8(model: nn.Module, scaling: str) -> None:
    from torchao import float8

    float8.convert_to_float8_training(
        model,
        config=float8.Float8LinearConfig.from_recipe_name(scaling),
        module_filter_fn=lambda _, name: name != "lm_head",
    )


def _layout(step: Step) -> torch.memory_format:
    return torch.channels_last if step.channels_last else torch.contiguous_format


def _batch(step: Step) -> Any:
    labels = torch.zeros(step.batch, dtype=torch.long)
    if step.model.startswith(("timm", "torchvision")):
        shape = step.batch, 3, step.size, step.size
        return torch.empty(shape, memory_format=_layout(step)), labels
    tokens = torch.ones(step.batch, step.size, dtype=torch.long)
    if step.model.startswith("gpt"):
        return tokens, tokens.flatten()
    if step.model.endswith("qa"):
        return {"input_ids": tokens, "start_positions": labels, "end_positions": labels}
    return {"input_ids": tokens, "labels": tokens}


def _loss(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, dict):
        return model(**batch).loss
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1])


class Gpt(nn.Module):
    """GPT-2's smallest size, with a head of its own."""

    def __init__(self, vocabulary: int, length: int, *, fused_attention: bool) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, 768), nn.Embedding(length, 768)
        blocks = (GptBlock(768, 12, fused_attention=fused_attention) for _ in range(12))
        head = nn.Linear(768, vocabulary, bias=False)
        self.layers = nn.Sequential(nn.Dropout(0.1), *blocks, nn.LayerNorm(768), head)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1])))


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, *, fused_attention: bool) -> None:
        super().__init__()
        self.heads, self.fused_attention = heads, fused_attention
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.after = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.before(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.after(self._attend(*parts).transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.fused_attention:
            return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        scores = query @ key.mT
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        return functional.dropout((scores / key.shape[-1] ** 0.5).softmax(-1), 0.1) @ value
