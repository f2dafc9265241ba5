"""LoRA on distilgpt2 with its frozen base in fp16. Downloads the model; needs peft.

autoprec tune examples/lora_gpt2.py --target t4 --precision fp16-mixed --steps 12
"""

from functools import cache
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

CHECKPOINT = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH = 2, 32


def build_model():
    base = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float16)
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    return get_peft_model(base, config)


def build_optimizer(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)


def train_data():
    return _batches()[2:]


def val_data():
    return _batches()[:2]


# No compute_loss: with labels in the batch, model(**batch).loss is the loss.


@cache
def _batches():
    """Passages of the language reference that comes with Python."""
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(CHECKPOINT)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return [_batch(ids) for ids in rows.split(BATCH_SIZE)]


def _batch(ids):
    # Nothing predicts a row's first token, but the Trainer would count it in the loss's divisor.
    labels = ids.index_fill(1, torch.tensor(0), -100)
    return BatchEncoding(
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    )
