"""A script may change its model, its optimizer or its loop long after any trial has ended."""

import pytest

FP16 = {"precision": "fp16-mixed", "loss_scale": {"init": 256}}

CHANGES = {
    "head": "model[3] = nn.Linear(32, 4); watched = model[3].weight",
    "weight": "watched = model[3].weight = nn.Parameter(model[3].weight.detach())",
    "stepped": "watched = group['params'][-1] = offset.requires_grad_()",
    "loose": "watched = offset.requires_grad_()",
    "input": "watched = x.requires_grad_()",
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_late_tensor_s_gradient_has_its_true_size(script, run, alone, change):
    loop = f"""
    group, offset = optimizer.param_groups[0], torch.zeros(4)
    for step in range(21):
        x, y = batch()
        if step == 20:
            {change}
        optimizer.zero_grad()
        F.cross_entropy(model(x) + 2 * offset, y).backward()
        optimizer.step()
    print(watched.grad.norm().item())
    """
    command, recipe = script(loop), FP16 | {"keep_fp32": ["0"]}  # so that no op casts the input
    assert float(run(recipe, command).stdout) == pytest.approx(float(alone(command)), rel=0.02)


def test_a_late_tensor_that_adds_no_op_is_found_within_a_hundred_passes(script, run, alone):
    loop = """
    offset = torch.zeros(4)
    for step in range(121):
        x, y = batch()
        offset.requires_grad_(step >= 20).grad = None
        optimizer.zero_grad()
        F.cross_entropy(model(x) + offset, y).backward()
        optimizer.step()
    print(offset.grad.norm().item())
    """
    command = script(loop)
    # With no guard, no audit happens to change how a pass looks.
    found = run(FP16, command, "--no-guard").stdout
    assert float(found) == pytest.approx(float(alone(command)), rel=0.05)


def test_a_new_module_in_an_fp32_module_s_place_is_kept_in_fp32(script, run):
    loop = """
    for step in range(22):
        x, y = batch()
        if step == 20:
            model[3] = nn.Linear(32, 4)
            model[3].register_forward_hook(lambda *call: print(call[2].dtype))
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    assert set(run(FP16 | {"keep_fp32": ["3"]}, script(loop)).stdout.split()) == {"torch.float32"}


@pytest.mark.parametrize("recipe", [FP16, {"precision": "bf16-mixed"}], ids=["fp16", "bf16"])
def test_a_batch_that_the_script_drops_costs_no_other_its_update(script, run, recipe):
    loop = """
    for step in range(20):
        x, y = batch()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x * (torch.nan if step % 2 else 1)), y)
        loss.backward()
        if loss.isfinite():
            optimizer.step()
    print(int(optimizer.state[model[0].weight]["step"]))
    """
    assert run(recipe, script(loop)).stdout == "10\n"
