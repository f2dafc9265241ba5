"""with_recipe in a real transformers Trainer, against a plain `autoprec.apply` loop."""

import pytest
import torch
from torch._functorch import config as functorch
from torch.utils.data import DataLoader

import autoprec
from autoprec import AutoprecError, Guard, GuardWarning, Recipe
from autoprec.recipes.modes import Mode
from autoprec.reporting.snippets import snippet

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from autoprec.integrations.transformers import with_recipe  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*has no TF32")

EVERY_FIELD = {
    "keep_fp32": ["transformer.h.0.mlp"],
    "loss_scale": {"init": 64, "growth_interval": 4},
    "eps": 1e-2,
    "clip_norm": 0.5,
    "lr_scale": 0.5,
    "warmup_steps": 8,
    "amsgrad": True,
}
TOKENS = torch.randint(2, 8, (40, 6), generator=torch.Generator().manual_seed(1))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: torch.float32}


@pytest.fixture(autouse=True)
def _global_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with torch.random.fork_rng(), functorch.patch(backward_pass_autocast="same_as_forward"):
        yield
    torch.backends.mha.set_fastpath_enabled(fast_path)
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, convolution
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def gpt(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def lora(base_dtype):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(gpt().to(base_dtype), config)


def watch(module):
    seen = set()
    module.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    return seen


class Recording(transformers.Trainer):
    """A user's subclass: batches in order, and a loss of its own."""

    factors = None

    def _get_train_sampler(self, dataset=None):
        return range(len(ROWS))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if return_outputs:
            return outputs.loss, outputs
        self.losses.append(outputs.loss.item())
        return outputs.loss * (self.factors or {}).get(len(self.losses), 1.0)


def arguments(kind=transformers.TrainingArguments, **changes):
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.05,
        "adam_beta2": 0.9,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind("out", **(defaults | changes))


def trainer_for(recipe, model=None, guard=False, factors=None, model_init=None, **changes):
    model = None if model_init else model or gpt()
    trainer = Recording(model, arguments(**changes), train_dataset=ROWS, model_init=model_init)
    trainer.losses, trainer.factors, trainer.model_accepts_loss_kwargs = [], factors, False
    return with_recipe(trainer, recipe, guard=guard)


def plain_loop(recipe, model=None, accumulate=1, factors=None):
    model = model or gpt()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, (0.9, 0.9), weight_decay=0, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 10 // accumulate)
    precision = autoprec.apply(recipe, model, optimizer, scheduler=scheduler, accumulate=accumulate)
    losses = []
    for batch in DataLoader(ROWS, batch_size=4):
        with precision.autocast():
            loss = model(**precision.cast(batch)).loss
        losses.append(loss.item())
        precision.backward(loss * (factors or {}).get(len(losses), 1.0))
        precision.step()
    return losses


def assert_trains_as(trainer, losses):
    trainer.train()
    assert trainer.losses == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("mode", Mode)
def test_every_mode_with_every_field(mode):
    recipe = Recipe(precision=mode, **EVERY_FIELD)
    trainer = trainer_for(recipe, logging_steps=1)
    block = trainer.model.transformer.h[0]
    half, kept = watch(block.attn.c_attn), watch(block.mlp.c_fc)
    assert_trains_as(trainer, plain_loop(recipe))
    assert trainer.lr_scheduler.last_epoch == 10
    assert 0.5 < trainer.state.log_history[0]["grad_norm"] < 10  # unscaled, and before clipping
    assert (half, kept) == ({HALVES[mode.half]}, {torch.float32})


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
def test_accumulation_with_a_skipped_step(mode):
    recipe, factors = Recipe(precision=mode, **EVERY_FIELD), {3: 1e9}
    trainer = trainer_for(recipe, factors=factors, gradient_accumulation_steps=2)
    assert_trains_as(trainer, plain_loop(recipe, accumulate=2, factors=factors))
    assert trainer.lr_scheduler.last_epoch == 5


@pytest.mark.parametrize("mode", ["fp16-mixed", "bf16-mixed", "fp16-master"])
def test_lora_on_a_frozen_half_base(mode):
    recipe = Recipe(precision=mode, **EVERY_FIELD | {"keep_fp32": [], "eps": 1e-6})
    half = HALVES[recipe.precision.half]
    trainer = trainer_for(recipe, lora(half))
    layer = trainer.model.base_model.model.transformer.h[0].attn.c_attn
    seen = watch(layer.lora_B.default)
    assert_trains_as(trainer, plain_loop(recipe, lora(half)))
    assert (layer.base_layer.weight.dtype, seen) == (half, {half})
    assert layer.lora_B.default.weight.any()


@pytest.mark.parametrize("build", [gpt, lambda: lora(torch.float16)], ids=["full", "lora"])
@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master", "bf16-true"])
def test_resuming_equals_an_uninterrupted_run(mode, build):
    recipe = Recipe(precision=mode, **EVERY_FIELD | {"keep_fp32": []})
    whole = trainer_for(recipe, build(), save_strategy="steps", save_steps=5)
    whole.train()
    resumed = trainer_for(recipe, build())
    resumed.train(resume_from_checkpoint="out/checkpoint-5")
    assert resumed.losses == whole.losses[5:]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert resumed.accelerator.scaler.get_scale() == 256


def test_model_init_and_a_second_train_call():
    recipe = Recipe(precision="fp16-master", **EVERY_FIELD)
    assert_trains_as(trainer_for(recipe, model_init=lambda: gpt()), plain_loop(recipe))
    trainer = trainer_for(recipe)
    trainer.train()
    trainer.train()
    assert trainer.losses[19] < 0.98 * trainer.losses[9]


def test_seq2seq_training_is_reduced_and_generation_is_not():
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    args = arguments(transformers.Seq2SeqTrainingArguments, max_steps=2, predict_with_generate=True)
    feed_forward = "decoder.block.0.layer.2.DenseReluDense"
    recipe = Recipe(precision="fp16-mixed", keep_fp32=[feed_forward], clip_norm=1.0)
    half, kept = watch(model.lm_head), watch(model.get_submodule(feed_forward).wo)
    trainer = with_recipe(transformers.Seq2SeqTrainer(model, args, train_dataset=ROWS), recipe)
    assert trainer.predict(ROWS[:4], max_length=4).predictions.dtype == "int64"
    assert half == {torch.float32}
    half.clear()
    trainer.train()
    assert isinstance(trainer, transformers.Seq2SeqTrainer)
    assert (half, kept) == ({torch.float16}, {torch.float32})


@pytest.mark.parametrize(
    ("own", "recipes", "used"),
    [(1.0, None, 1.0), (0.1, None, 0.1), (0.0, None, None), (1.0, 5.0, 5.0)],
)
def test_the_trainers_clipping_is_kept_and_only_its_default_gives_way(own, recipes, used):
    recipe = Recipe(precision="fp16-mixed", loss_scale={"init": 64}, eps=0.01)
    expected = plain_loop(recipe.replace(clip_norm=used))
    assert_trains_as(trainer_for(recipe.replace(clip_norm=recipes), max_grad_norm=own), expected)
    other = plain_loop(recipe.replace(clip_norm=None if used == 1 else 1.0))
    assert other != pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-master", "bf16-true"])
def test_evaluation_and_generation_run_as_written(mode):
    trainer = trainer_for(mode, max_steps=2)
    trainer.train()
    model, plain = trainer.model.eval(), gpt().eval()
    plain.load_state_dict(model.state_dict())
    with torch.no_grad():
        expected = plain(TOKENS[:4]).logits
    assert torch.equal(torch.from_numpy(trainer.predict(ROWS[:4]).predictions), expected)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    generated, wanted = (m.generate(TOKENS[:4], **options).logits[0] for m in (model, plain))
    torch.testing.assert_close(generated, wanted, atol=1e-6, rtol=0)
    assert model.lm_head.weight.dtype == (torch.bfloat16 if mode == "bf16-true" else torch.float32)


def test_a_teacher_in_the_training_step_is_reduced():
    teacher = gpt(seed=1).eval()

    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            with torch.no_grad():
                target = teacher(**inputs).logits
            return (model(**inputs).logits - target).float().square().mean()

    seen = watch(teacher.lm_head)
    with_recipe(Distilling(gpt(), arguments(max_steps=1), train_dataset=ROWS), "bf16-mixed").train()
    assert seen == {torch.bfloat16}


def sft_trainer(**changes):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(n): n for n in range(16)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    torch.manual_seed(0)
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 16)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    rows = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
    args = arguments(trl.SFTConfig, max_steps=4, logging_steps=1, adam_epsilon=0.01, **changes)
    model = transformers.LlamaForCausalLM(config)
    return trl.SFTTrainer(
        model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
    )


def printed(from_script):
    def train(trainer, recipe):
        exec(snippet(recipe, "transformers", from_script=from_script), {"trainer": trainer})

    return train


WAYS = {
    "plugin": lambda trainer, recipe: with_recipe(trainer, recipe).train(),
    "printed": printed(from_script=False),
    "printed for a script": printed(from_script=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
def test_trl_trains_with_its_own_clipping_and_evaluates_in_fp32(way, mode):
    def history(trainer):
        steps = [log for log in trainer.state.log_history if "loss" in log]
        return [log[key] for log in steps for key in ("loss", "grad_norm")]

    plain, unclipped, trainer = (sft_trainer(bf16=False, max_grad_norm=n) for n in (0.1, 0, 0.1))
    plain.train()
    unclipped.train()
    seen = watch(trainer.model.model.layers[0].mlp.up_proj)
    recipe = Recipe(precision=mode, keep_fp32=["model.layers.0.self_attn"], loss_scale={"init": 64})
    WAYS[way](trainer, recipe)
    assert history(trainer) == pytest.approx(history(plain), rel=0.01)
    assert history(unclipped) != pytest.approx(history(plain), rel=0.01)
    assert seen == {torch.float16}
    plain.model.load_state_dict(trainer.model.state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_trl_s_default_of_bf16_is_refused_with_what_to_pass(way):
    with pytest.raises(
        (AutoprecError, AssertionError), match=r"pass bf16=False(,| and) fp16=False"
    ):
        WAYS[way](sft_trainer(), Recipe(precision="bf16-true"))


def test_the_guard_keeps_a_nan_from_the_weights(tmp_path):
    guard = Guard(folder=tmp_path)
    trainer = trainer_for("bf16-mixed", guard=guard, factors={4: torch.nan}, max_grad_norm=0)
    with pytest.warns(GuardWarning, match="step 4: the loss is nan"):
        trainer.train()
    assert all(p.isfinite().all() for p in trainer.model.parameters())
    assert torch.equal(torch.load(tmp_path / "step-4.pt")["batch"]["input_ids"], TOKENS[12:16])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"bf16": True}, "has bf16=True; pass bf16=False, fp16=False to TrainingArguments"),
        ({"fp16": True}, "has fp16=True; pass bf16=False, fp16=False"),
        ({"bf16_full_eval": True}, "would recast the weights"),
        ({"max_grad_norm": 2.0}, "remove max_grad_norm"),
        ({"tf32": True}, "contradicts a bf16-true recipe"),
        ({"fsdp": True}, "FSDP, DeepSpeed"),
        ({"deepspeed": "config.json"}, "FSDP, DeepSpeed"),
        ({"_n_gpu": 2}, "launch with torchrun"),
        ({"optim": "galore_adamw_layerwise"}, "during the backward pass"),
    ],
)
def test_conflicting_arguments_are_refused(setting, message):
    trainer = transformers.Trainer(gpt(), arguments())
    vars(trainer.args).update(setting)  # several cannot be constructed without a GPU
    with pytest.raises(AutoprecError, match=message):
        with_recipe(trainer, Recipe(precision="bf16-true", clip_norm=0.5))
    assert trainer.model.dtype == torch.float32


def test_a_second_recipe_is_refused():
    with pytest.raises(AutoprecError, match="already under a recipe"):
        with_recipe(trainer_for(Recipe(clip_norm=1.0)), "bf16-mixed")


def test_a_forward_pass_outside_the_recipe_is_refused():
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(model(**inputs).loss)

    trainer = OwnStep(gpt(), arguments(max_grad_norm=0), train_dataset=ROWS)
    with pytest.raises(AutoprecError, match="does not call compute_loss"):
        with_recipe(trainer, "bf16-mixed").train()
