"""What `run` must not cost: waits for the device, and memory."""

import pytest

FUSED = """
model = network()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
"""


def test_an_fp16_step_waits_for_the_device_after_its_call_and_its_backward_pass(script, run):
    loop = """
    from autoprec.step import precision
    read_all, waits = precision.read_all, []
    precision.read_all = lambda scalars: waits.append(step) or read_all(scalars)
    item = torch.Tensor.item
    for step in range(4):
        x, y = batch()
        optimizer.zero_grad()
        torch.Tensor.item = lambda tensor: waits.append(step) or item(tensor)
        scores, torch.Tensor.item = model(x), item
        F.cross_entropy(scores, y).backward()
        optimizer.step()
    print([step for step in waits if step])  # the first is audited
    """
    recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 256}}
    assert run(recipe, script(loop)).stdout == "[1, 1, 2, 2, 3, 3]\n"


def test_a_fused_bf16_step_is_skipped_on_the_device_and_reported_a_step_later(script, run, project):
    loop = """
    from autoprec.step import precision
    read_all, waits, moved = precision.read_all, [], []
    precision.read_all = lambda scalars: waits.append(step) or read_all(scalars)
    for step in range(4):
        x, y = batch()
        before = model[0].weight.clone()
        optimizer.zero_grad()
        F.cross_entropy(model(x * (torch.nan if step == 2 else 1)), y).backward()
        optimizer.step()
        moved.append(not torch.equal(before, model[0].weight))
        weights = before if step == 2 else locals().get("weights")
    saved = torch.load("autoprec-faults/step-3.pt")["model"]["0.weight"]
    updates = int(optimizer.state[model[0].weight]["step"])
    print(set(waits), moved, updates, torch.equal(saved, weights))
    """
    ended = run({"precision": "bf16-mixed"}, script(loop, FUSED))
    assert ended.stdout == "{0} [True, True, False, True] 3 True\n"
    assert "step 3: the loss is nan; the update was skipped" in ended.stderr


def test_ordinary_steps_take_a_short_cut_that_changes_no_bit(script, run):
    loop = """
    from autoprec.frontends.script.hooks import Hooks
    adopt, calls = Hooks.adopt, []
    Hooks.adopt = lambda hooks, module: calls.append(step) or adopt(hooks, module)
    for step in range(40):
        x, y = batch()
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) * (1e6 if step == 30 else 1)).backward()
        optimizer.step()
    updates = int(optimizer.state[model[0].weight]["step"])
    print(sum(12 <= step < 30 for step in calls) < 4, updates, model[3].bias.tolist())
    """
    recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 256, "growth_interval": 7}}
    guarded, plain = (run(recipe, script(loop), *flags).stdout for flags in ([], ["--no-guard"]))
    assert guarded == plain.replace("False", "True")
    assert guarded.startswith("True 39 ")


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
def test_a_finished_fold_is_freed_and_steps_leave_nothing_behind(script, run, mode):
    loop = """
    import gc, weakref
    finished, objects = [], []
    for fold in range(2):
        model = nn.Sequential(network(), nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(360 if fold else 160):
            x, y = batch()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if fold and step in (259, 359):  # Python's and torch's caches have filled by then
                gc.collect()
                objects.append(sys.getallocatedblocks())
        finished += map(weakref.ref, (model[0][0].weight, model[1].running_mean, optimizer))
        del model, optimizer
        gc.collect()
    print(sum(one() is not None for one in finished), objects[1] - objects[0] < 100)
    """
    recipe = {"precision": mode, "keep_fp32": ["0.0"]}
    assert run(recipe, script(loop, set_up="")).stdout == "0 True\n"


def test_a_model_that_is_freed_in_the_middle_of_a_pass_changes_nothing(script, run):
    loop = """
    def free(*_):
        spare.clear()

    spare, dtypes = [network(16, 16)], set()
    model[0].register_forward_hook(lambda layer, *_: dtypes.add(layer.weight.dtype))
    for step in range(4):
        x, y = batch()
        if step == 0:
            with torch.no_grad():
                spare[0](x)
        if step == 2:
            model[1].register_forward_hook(free)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    print(*dtypes)
    """
    assert run({"precision": "fp16-master"}, script(loop)).stdout == "torch.float16\n"


def test_the_short_cut_does_not_reduce_an_evaluation_that_once_had_the_steps_batch(script, run):
    loop = """
    class Telling(nn.Linear):
        def forward(self, x):
            dtypes.append((y := super().forward(x)).dtype)
            return y

    model, dtypes = nn.Sequential(Telling(16, 4)), []
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(20):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model(x if step < 15 else batch()[0])
    print(*dtypes[-2:])
    """
    printed = run({"precision": "bf16-mixed"}, script(loop, set_up="")).stdout
    assert printed == "torch.bfloat16 torch.float32\n"


def test_slices_of_a_sequential_are_put_under_the_recipe_once(script, run):
    loop = """
    from autoprec.frontends.script.hooks import Hooks
    install, installs, dtypes = Hooks.install_recipe, [], set()
    Hooks.install_recipe = lambda hooks: installs.append(step) or install(hooks)
    model[3].register_forward_hook(lambda layer, args, result: dtypes.add(result.dtype))
    for step in range(9):
        x, y = batch()
        dtypes.clear()
        optimizer.zero_grad()
        F.cross_entropy(model[2:](model[:2](x)), y).backward()
        optimizer.step()
    print(max(installs) < 3, *dtypes)
    """
    assert run({"precision": "bf16-mixed"}, script(loop)).stdout == "True torch.bfloat16\n"


def test_the_short_cut_keeps_a_step_in_sight_of_hooks_and_of_the_profiler(script, run):
    loop = """
    def train(steps):
        for _ in range(steps):
            x, y = batch()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    train(15)
    with torch.profiler.profile() as profile:
        train(2)
    print(sum(event.name == "Optimizer.step#Adam.step" for event in profile.events()))
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook,
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook,
    ):
        calls = []
        with register(lambda *_: calls.append(1)):
            train(3)
        print(len(calls))
    """
    assert run({"precision": "bf16-mixed"}, script(loop)).stdout.split() == ["2", *"3333"]


def test_the_short_cut_heeds_the_arguments_of_backward(script, run):
    loop = """
    for step in range(15):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    def gradients(*passes):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        for arguments in passes:
            loss.backward(**arguments)
        return model[0].bias.grad, model[3].bias.grad

    first, last = gradients({})
    print(torch.allclose(gradients({"retain_graph": True}, {})[0], 2 * first))
    print(torch.allclose(gradients({"gradient": torch.tensor(2.0)})[1], 2 * last, atol=1e-4))
    print(gradients({"inputs": [model[3].bias]})[0], end=" ")
    print(gradients({"create_graph": True})[0].grad_fn is None)
    """
    recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 256}}
    assert run(recipe, script(loop)).stdout == "True\nTrue\nNone False\n"
