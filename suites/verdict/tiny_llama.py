"""Two-layer Llama, trained from scratch on a Markov chain with warm-up and cosine decay."""

import math

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCAB, LENGTH = 64, 16


def build_model():
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def make_batches(count, seed):
    moves = (3 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))).softmax(-1)
    rng = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(VOCAB, (count * 16,), generator=rng)]
    for _ in range(LENGTH - 1):
        tokens.append(torch.multinomial(moves[tokens[-1]], 1, generator=rng)[:, 0])
    return [{"input_ids": ids, "labels": ids} for ids in torch.stack(tokens, 1).split(16)]


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(4, seed=2)


def compute_loss(model, batch):
    return model(**batch).loss


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))


def build_scheduler(optimizer):
    def factor(step):
        return min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * min(step / 300, 1)))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
