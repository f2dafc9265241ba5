"""Half weights round nothing else that the script keeps or passes."""

import pytest

MODES = ["bf16-true", "fp16-master"]


def recipe(mode):
    return {"precision": mode} | ({"loss_scale": {"init": 1024}} if "master" in mode else {})


@pytest.mark.parametrize("mode", MODES)
def test_inputs_and_buffers_stay_whole(script, run, mode):
    set_up = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.rnn = network(16, 8), nn.GRU(8, 4)
            self.register_buffer("seen", torch.tensor([5000.0]))

        def forward(self, x, time):
            self.seen += 1
            self.time = time.item()
            return self.rnn(self.body(x)[None])[0][0]

    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    loop = """
    for step in range(3):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x, torch.tensor([4999.0])), y).backward()
        optimizer.step()
    print(model.seen.item(), model.time)
    """
    assert run(recipe(mode), script(loop, set_up)).stdout.split() == ["5003.0", "4999.0"]


@pytest.mark.parametrize(
    ("make", "update", "values"),
    [
        (
            "{name: value.clone() for name, value in model.state_dict().items()}",
            "[average[name].lerp_(value, 1e-3) for name, value in model.state_dict().items()]",
            "average.values()",
        ),
        (
            "copy.deepcopy(model).requires_grad_(False)",
            "[a.lerp_(w, 1e-3) for a, w in zip(average.parameters(), model.parameters())]",
            "average.parameters()",
        ),
        (
            "AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))",
            "average.update_parameters(model)",
            "average.parameters()",
        ),
    ],
    ids=["dict", "copy", "AveragedModel"],
)
def test_an_average_of_the_weights_moves_as_in_fp32(script, run, alone, make, update, values):
    loop = f"""
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    flat = lambda tensors: torch.cat([tensor.detach().flatten() for tensor in tensors])
    for step in range(80):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        with torch.no_grad():
            if step == 0:
                average = {make}
                start = flat({values})
            {update}
    print((flat({values}) - start).norm().item(), model[0].weight.dtype)
    """
    command = script(loop)
    moved, dtype = run({"precision": "bf16-true"}, command).stdout.split()
    assert dtype == "torch.bfloat16"
    assert float(moved) == pytest.approx(float(alone(command).split()[0]), rel=0.1)


@pytest.mark.parametrize("mode", MODES)
def test_so_does_one_inside_the_trained_model_that_starts_late(script, run, mode):
    set_up = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = network()
            self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
            self.idle = nn.Parameter(torch.ones(4))

        def forward(self, x, rate):
            with torch.no_grad():
                self.frozen.mul_(1 - rate), self.idle.mul_(1 - rate)
            return self.body(x)

    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    loop = """
    for step in range(30):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x, 1e-4 * (step >= 10)), y).backward()
        optimizer.step()
    print(model.frozen[0].item(), model.idle[0].item(), model.body[0].weight.grad.numpy().max())
    """
    frozen, idle, slope = map(float, run(recipe(mode), script(loop, set_up)).stdout.split())
    assert frozen == idle == pytest.approx((1 - 1e-4) ** 20)
    assert slope > 0
