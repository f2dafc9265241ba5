"""A call is reduced only if such a call was compared with fp32."""

import pytest

import autoprec

# `say` prints the dtype that a model's first layer last computed in.
SET_UP = """
def watched(model):
    model[0].register_forward_hook(lambda layer, _, output: vars(layer).update(last=output.dtype))
    return model


def say(name, model):
    print(name, str(model[0].last).removeprefix("torch."))


model = watched(network())
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)


def train(x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
FP16 = {"precision": "fp16-mixed", "loss_scale": {"init": 1024}}


def dtypes(done):
    return dict(line.split() for line in done.stdout.splitlines())


def test_a_teacher_is_reduced_and_evaluation_and_late_models_are_not(script, tune, run, line_of):
    loop = """
    teacher = watched(nn.Sequential(nn.Linear(16, 4))).eval().requires_grad_(False)
    for step in range(400):
        x, _ = batch()
        with torch.no_grad():
            target = teacher(x).softmax(1)
        train(x, target)
        say("teacher", teacher), say("training", model)
        if step % 20 == 19:
            with torch.no_grad():
                assert model(1e5 * x).isfinite().all()
                teacher(1e5 * x)
            say("evaluation", model), say("teacher-aside", teacher)
    scorer = watched(network(4, 1))
    scorer(model(batch()[0]))
    say("late", scorer), say("last", model)
    """
    command = script(loop, SET_UP)
    result = tune(command)
    assert (result.status, result.findings) == ("recommended", ())
    [note] = [note for note in result.notes if note.startswith("Left as written")]
    assert line_of("assert model(1e5") in note
    assert "Frozen in the trials: teacher." in note

    reduced = dict.fromkeys(["teacher", "training"], "float16")
    whole = dict.fromkeys(["evaluation", "teacher-aside", "late", "last"], "float32")
    assert dtypes(run(result, command)) == reduced | whole


def test_a_rollout_is_reduced_and_a_test_episode_is_not(script, tune, run):
    loop = """
    def act(x):
        with torch.no_grad():
            return torch.distributions.Categorical(logits=model(x)).sample()

    actions = torch.zeros(32, dtype=torch.long)
    for step in range(100):
        x, y = batch()
        actions[:] = act(x)
        say("rollout", model)
        taken = model(x).log_softmax(1).gather(1, actions[:, None])[:, 0]
        optimizer.zero_grad()
        (-taken * ((actions == y).float() - 0.25)).mean().backward()
        optimizer.step()
        if step % 10 == 0:
            act(batch()[0])
            say("test", model)
    """
    command = script(loop, SET_UP)
    found = dtypes(run(tune(command, "bf16-mixed"), command))
    assert found == {"rollout": "bfloat16", "test": "float32"}


def test_a_new_kind_of_training_call_trains_as_written_and_is_told_with_no_guard(
    script, tune, run, line_of
):
    loop = """
    head = watched(network(4, 4))
    optimizer.add_param_group({"params": head.parameters()})
    for step in range(400):
        train(*batch())
    x, y = batch()
    F.cross_entropy(head(1e5 * x[:, :4]), y).backward()
    optimizer.step()
    say("head", head)
    assert all(weight.isfinite().all() for weight in head.parameters())
    """
    command = script(loop, SET_UP)
    result = tune(command)
    assert any("Never reached by a gradient: head." in note for note in result.notes)
    done = run(result, command, "--no-guard")
    assert dtypes(done) == {"head": "float32"}
    assert f"no trial compared the call at {line_of('head(1e5')}" in done.stderr


def test_the_script_s_own_autocast_rules_what_is_left_alone(script, run):
    loop = """
    amp = False
    x, y = batch()
    with torch.autocast("cpu", enabled=amp):
        train(x, y)
    say("switched-off", model)
    with torch.autocast("cuda", enabled=False):
        train(x, y)
    say("protected", model)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        model(x)
        say("own", model)
        with torch.autocast("cpu", enabled=amp):
            model(x)
        say("nested", model)
    """
    assert dtypes(run(FP16, script(loop, SET_UP))) == {
        "switched-off": "float16",
        "protected": "float32",
        "own": "bfloat16",
        "nested": "float32",
    }


def test_accelerate_s_way_to_turn_autocast_off_is_honoured(script, run):
    pytest.importorskip("accelerate")
    loop = """
    from accelerate import Accelerator, AutocastKwargs

    accelerator = Accelerator()
    with accelerator.autocast():
        train(*batch())
    say("usual", model)
    with accelerator.autocast(AutocastKwargs(enabled=False)):
        train(*batch())
    say("protected", model)
    """
    assert dtypes(run(FP16, script(loop, SET_UP))) == {"protected": "float32", "usual": "float16"}


def test_tf32_is_on_for_the_step_alone(script, run):
    loop = """
    tell = lambda name: print(name, torch.backends.cuda.matmul.allow_tf32)
    model[0].register_forward_hook(lambda *_: tell(f"gradients={torch.is_grad_enabled()}"))
    model[0].weight.register_hook(lambda _: tell("backward"))
    train(*batch())
    tell("between")
    with torch.no_grad():
        model(batch()[0])
    """
    assert dtypes(run({"precision": "tf32"}, script(loop, SET_UP))) == {
        "gradients=True": "True",
        "backward": "True",
        "between": "False",
        "gradients=False": "False",
    }


def test_channels_last_changes_no_view_and_no_reshape(script, run, alone):
    set_up = """
    class Net(nn.Sequential):
        def forward(self, x):
            maps = super().forward(x)
            return maps if self.training else maps.view(len(x), -1)

    model = Net(nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 3, 3, padding=1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    kept = []
    model[1].register_forward_hook(lambda layer, inputs, output: kept.append(output))
    """
    loop = """
    show = lambda tensor: print(*tensor.view(-1)[:12].tolist())
    x, y = batch()
    maps = model(x)
    maps.reshape(32, -1)[:, 0] = 0  # a view in the usual layout, and a copy in the other
    F.cross_entropy(maps.view(32, -1), y).backward()
    optimizer.step()
    show(kept[0].view(32, -1)[0, 1:]), show(optimizer.state[model[1].weight]["momentum_buffer"])
    show(model[1].weight.grad)
    with torch.no_grad():
        show(model.eval()(x))
    show(nn.utils.parameters_to_vector(model.parameters()))
    """
    command = script(loop, set_up)
    found, true = run({"channels_last": True}, command).stdout, alone(command)
    assert [*map(float, found.split())] == pytest.approx([*map(float, true.split())], abs=1e-5)


def test_weights_that_no_torch_optimizer_updates_get_true_gradients(script, run, alone):
    loop = """
    for step in range(20):
        x, y = batch()
        model.zero_grad()
        (loss := 1e3 * F.cross_entropy(model(x), y)).backward()
        for weight in model.parameters():
            weight.data -= 1e-4 * weight.grad
    print(loss.item())
    """
    command = script(loop, "model = network()")
    done = run({"precision": "fp16-mixed"}, command)
    assert done.stdout == alone(command)
    assert "The script trains without the recipe" in done.stderr


def test_so_do_those_that_are_updated_by_hand_beside_an_optimizer(script, run):
    set_up = """
    model = network()
    optimizer = torch.optim.Adam(model[0].parameters(), lr=5e-3)
    """
    loop = """
    for step in range(60):
        x, y = batch()
        model.zero_grad()
        (loss := 100 * F.cross_entropy(model(x), y)).backward()
        for weight in model[3].parameters():
            weight.data -= 1e-3 * weight.grad
        optimizer.step()
    print(loss.item())
    """
    assert float(run({"precision": "fp16-mixed"}, script(loop, set_up)).stdout) < 60


def test_an_evaluation_that_turns_to_nan_fails_check(script, tune):
    loop = """
    for step in range(400):
        x, y = batch()
        train(x, y)
        if step % 10 == 9:
            with torch.no_grad():
                model(x / {})
    """
    tune(script(loop.format(1), SET_UP))
    script(loop.format(0), SET_UP)
    [checked] = autoprec.check(progress=False).baselines
    assert [row.name for row in checked.checks if row.status == "failed"] == ["evaluation"]


@pytest.mark.parametrize(("data", "dtype"), [("batch()", "float16"), ("whole", "float32")])
def test_a_second_pass_on_a_step_s_own_batch_is_that_step_s_call(script, run, data, dtype):
    loop = f"""
    whole = batch()
    for step in range(3):
        x, y = {data}
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    model[3].register_forward_hook(lambda _, __, output: print(output.dtype))
    model(x)
    model(x.clone())
    """
    printed = run({"precision": "fp16-mixed"}, script(loop)).stdout
    assert printed.split() == [f"torch.{dtype}", "torch.float32"]


def test_a_module_in_a_loader_s_worker_is_left_to_its_own_autocast(script, run):
    loop = """
    embed = nn.Linear(16, 16).requires_grad_(False)

    def collate(_):
        with torch.autocast("cpu", torch.bfloat16):
            return embed(batch()[0])

    for x in torch.utils.data.DataLoader(range(2), collate_fn=collate, num_workers=1):
        model(x.float()).sum().backward()
        optimizer.step()
    print(x.dtype)
    """
    assert run({"precision": "fp16-mixed"}, script(loop)).stdout == "torch.bfloat16\n"
