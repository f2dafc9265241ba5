"""The training script of `benchmarks/healing.py`: small real architectures, and faults to plant.

    python benchmarks/long_runs.py MODEL [--fault NAME] [--steps N] [--seed N] [--amp DTYPE]

It is plain fp32, unless `--amp` asks for PyTorch's own autocast and GradScaler. A fault begins at
step 600. The images are scikit-learn's digits, and the text is Python's own documentation.
"""

import argparse
import hashlib
import json
import math
from contextlib import nullcontext
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_digits
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
START, CREEP = 600, 400
now = SimpleNamespace(step=0)

pixels, labels = (torch.tensor(array).to(DEVICE) for array in load_digits(return_X_y=True))
pixels = pixels.float().view(-1, 1, 8, 8) / 16
text = torch.tensor([min(ord(c), 127) for c in " ".join("".join(topics.values()).split())])


def digits(held_out):
    rows = torch.arange(1400, len(labels)) if held_out else torch.randint(1400, (16,))
    return pixels[rows] + (0 if held_out else 0.2 * torch.randn_like(pixels[rows])), labels[rows]


def letters(held_out):
    starts = torch.arange(128) * 300 if held_out else torch.randint(40_000, len(text) - 33, (8,))
    rows = text[starts[:, None] + torch.arange(33)].to(DEVICE)
    return rows[:, :-1], rows[:, 1:].flatten()


def masked_letters(held_out):
    tokens, _ = letters(held_out)
    is_hidden = torch.rand(tokens.shape, device=DEVICE) < 0.2
    return tokens.masked_fill(is_hidden, 0), tokens.flatten()


def noisy_digits(held_out):
    images, _ = digits(held_out)
    return images + 0.4 * torch.randn_like(images), images


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(128, 32), nn.LSTM(32, 64, batch_first=True)
        self.head = nn.Linear(64, 128)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = self.block(1, 16), self.block(16, 32), self.block(48, 16)
        self.head = nn.Conv2d(16, 1, 1)

    def block(self, inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, images):
        skip = self.down(images)
        deep = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([skip, deep], 1)))


class T5(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
        self.t5 = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=128, **sizes))

    def forward(self, tokens):
        return self.t5(tokens[:, :1], decoder_input_ids=tokens, use_cache=False)


BLOCKS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
BLOCKS |= {"num_attention_heads": 2}
TEXT = BLOCKS | {"vocab_size": 128, "use_cache": False}
IMAGES = {"num_channels": 1, "num_labels": 10}
# Each with its data and its learning rate. Batch norm, routing and high rates make some chaotic.
MODELS = {
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(
                embedding_size=16,
                hidden_sizes=[16, 32],
                depths=[2, 2],
                layer_type="basic",
                **IMAGES,
            )
        ),
        digits,
        1e-2,
    ),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(
                patch_size=2, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], **IMAGES
            )
        ),
        digits,
        3e-3,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(image_size=8, patch_size=4, **BLOCKS, **IMAGES)
        ),
        digits,
        3e-3,
    ),
    "unet": (UNet, noisy_digits, 1e-2),
    "lstm": (Recurrent, letters, 1e-2),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=2, use_cache=False)
        ),
        letters,
        3e-3,
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), letters, 3e-3),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(
                num_local_experts=4, num_key_value_heads=2, experts_implementation="eager", **TEXT
            )
        ),
        letters,
        1e-2,
    ),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), masked_letters, 3e-3),
    "t5": (T5, letters, 1e-2),
}


def grown(size, *, slowly=False):
    """1 until the fault begins, and then `size`: at once, or by a steady factor at each step."""
    progress = (now.step - START) / CREEP if slowly else float(now.step >= START)
    return size ** min(max(progress, 0.0), 1.0)


# Each takes a layer's input and result, and in exact arithmetic changes nothing, or next to it.
def massive(x, y):
    size = grown(2.0**10)
    return y * size * size / size / size


def growing(x, y):
    return y * grown(1e6, slowly=True) / grown(1e6, slowly=True)


def clamped(x, y):
    size, limit = grown(2.0**10), torch.finfo(y.dtype).max
    return (y * size * size).clamp(-limit, limit) / size / size


def faint(x, y):
    size = grown(2.0**14)
    return y / size / size * size * size


def offset(x, y):
    return (y + (grown(2048.0) - 1)) - (grown(2048.0) - 1)


def creeping_offset(x, y):
    size = grown(2048.0, slowly=True) - 1
    return (y + size) - size


def late_mask(x, y):
    return y.masked_fill(y < -1e3, -1e9) if now.step >= START else y


def long_sum(x, y):
    turns, total = round(grown(600.0)), y.new_zeros(())
    for _ in range(turns):
        total = total + 1
    return y * (total / turns)


def large_phase(x, y):
    phase = y.new_ones(()) * (2 * math.pi * (round(grown(700.0)) - 1))
    return y * torch.cos(phase)


def faint_root(x, y):
    small = (y.abs() + 1) / grown(2.0**14)
    return y + 1e-3 * (small * small).sqrt()


def raw_counts(inputs):
    return inputs * grown(2e5)


class Planted(nn.Module):
    def __init__(self, layer, change):
        super().__init__()
        self.layer, self.change = layer, change

    def forward(self, x):
        return self.change(x, self.layer(x))


def fault(model, dtype, *, layer=None, change=None, inputs=None, weight=1.0, is_silent=True):
    return SimpleNamespace(**locals())


FAULTS = {
    "inputs in raw counts": fault("resnet", "fp16", inputs=raw_counts, is_silent=False),
    "massive activations": fault(
        "llama", "fp16", layer="model.layers.1.mlp.down_proj", change=massive, is_silent=False
    ),
    "activations that grow": fault(
        "gpt2", "fp16", layer="transformer.h.0.attn.c_attn", change=growing, is_silent=False
    ),
    "a mask of -1e9": fault("bert", "fp16", layer="cls", change=late_mask, is_silent=False),
    "the root of a faint value": fault(
        "unet", "fp16", layer="middle.0", change=faint_root, is_silent=False
    ),
    "a summed loss": fault("lstm", "fp16", weight=1e9, is_silent=False),
    "an overflow behind a clamp": fault(
        "t5", "fp16", layer="t5.decoder.block.0.layer.2.DenseReluDense", change=clamped
    ),
    "activations that underflow": fault(
        "convnext", "fp16", layer="convnext.embeddings.patch_embeddings", change=faint
    ),
    "a tiny loss weight": fault("gpt2", "fp16", weight=1e-10),
    "a large offset": fault("unet", "bf16", layer="head", change=offset),
    "an offset that creeps": fault("lstm", "bf16", layer="head", change=creeping_offset),
    "an offset in one of many layers": fault(
        "mixtral", "bf16", layer="model.layers.0.self_attn.v_proj", change=offset
    ),
    "a sum that stalls": fault("vit", "bf16", layer="classifier", change=long_sum),
    "a large phase": fault("llama", "bf16", layer="model.layers.0.mlp.up_proj", change=large_phase),
}


def loss_of(model, data, planted, *, held_out=False):
    inputs, targets = data(held_out)
    result = model(planted.inputs(inputs) if planted and planted.inputs else inputs)
    result = getattr(result, "logits", result).float()
    if targets.is_floating_point():
        return F.mse_loss(result, targets)
    return F.cross_entropy(result.flatten(0, -2), targets)


def train(name, planted, steps, amp):
    build, data, rate = MODELS[name]
    model = build().to(DEVICE).train()
    if planted and planted.layer:
        layer = model.get_submodule(planted.layer)
        model.set_submodule(planted.layer, Planted(layer, planted.change))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    scaler = torch.amp.GradScaler(DEVICE, enabled=amp == "float16")
    for now.step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min(1.0, 3 * (1 - now.step / steps))
        optimizer.zero_grad()
        with torch.autocast(DEVICE, getattr(torch, amp)) if amp else nullcontext():
            loss = loss_of(model, data, planted)
        weight = grown(planted.weight) if planted else 1.0
        scaler.scale(loss * weight).backward()
        if weight != 1:
            for parameter in model.parameters():
                parameter.grad /= weight
        scaler.step(optimizer)
        scaler.update()
        yield model, loss.item()


def result(name, fault, steps, seed, amp):
    """The loss on held-out data in fp32, a digest of the weights, and the training losses."""
    torch.manual_seed(seed)
    planted, arithmetic = FAULTS.get(fault), nullcontext()
    if amp and DEVICE == "cpu":
        from autoprec.emulation.numerics import cuda_numerics

        arithmetic = cuda_numerics(half=True, tf32=False)
    with arithmetic:
        (model, *_), losses = zip(*train(name, planted, steps, amp), strict=True)
    torch.manual_seed(0)
    with torch.no_grad():
        score = loss_of(model.eval(), MODELS[name][1], planted, held_out=True).item()
    tensors = b"".join(t.cpu().numpy().tobytes() for t in model.state_dict().values())
    return {"score": score, "weights": hashlib.sha256(tensors).hexdigest(), "losses": losses}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--amp", choices=("float16", "bfloat16"))
    args = parser.parse_args()
    print(json.dumps(result(args.model, args.fault, args.steps, args.seed, args.amp)))
