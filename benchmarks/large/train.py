"""A training script for published jobs. Under torchrun it shards with FSDP2."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--size", type=int, required=True, help="tokens")
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--lora", type=int, default=0)
parser.add_argument("--weights", default="float32", choices=["float32", "bfloat16"])
args = parser.parse_args()
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def language_model():
    import transformers as tf

    def gpt(width, layers, heads):
        return tf.GPT2Config(
            vocab_size=50368,
            n_positions=2048,
            n_embd=width,
            n_layer=layers,
            n_head=heads,
            activation_function="gelu",
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
        )

    config = {
        "santacoder": lambda: tf.GPTBigCodeConfig(
            vocab_size=49280, n_positions=2048, n_embd=2048, n_layer=24, n_head=16
        ),
        "mistral-7b": lambda: tf.MistralConfig(sliding_window=None),
        "llama-70b": lambda: tf.LlamaConfig(
            hidden_size=8192,
            intermediate_size=28672,
            num_hidden_layers=80,
            num_attention_heads=64,
            num_key_value_heads=8,
        ),
        "mpt-1b": lambda: gpt(2048, 24, 16),
        "mpt-7b": lambda: gpt(4096, 32, 32),
    }[args.model]()
    config.use_cache = False
    model = tf.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.weights))
    if args.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if args.lora:
        import peft

        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=args.lora, lora_dropout=0.1, target_modules=targets)
        )
    return model


def loss_in_half(logits, labels, **_):
    """As transformers 4.45 did for santacoder. Later ones first make an fp32 copy of the logits."""
    with torch.autocast("cuda", enabled=False):
        shifted = logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(shifted, labels[:, 1:].flatten())


model = language_model().train()
if args.model == "santacoder":
    model.loss_function = loss_in_half
if "RANK" in os.environ:
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for block in [
        m for m in model.modules() if type(m).__name__.endswith(("Block", "DecoderLayer"))
    ]:
        fully_shard(block, mp_policy=policy)
    fully_shard(model, mp_policy=policy)
else:
    model.to(device)

weights = [p for p in model.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(weights, 1e-5)

for _ in range(1000):
    tokens = torch.randint(32000, (args.batch, args.size), device=device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
