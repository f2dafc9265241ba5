import copy
import runpy
from itertools import cycle, islice

import pytest
import torch
from torch import nn

import autoprec
from autoprec.emulation.numerics import cuda_numerics
from autoprec.step.small_updates import round_stochastically

METHODS = ["stochastic", "compensated"]


def stepper(model, optimizer, method, precision="bf16-true"):
    recipe = {"precision": precision, "small_updates": None if precision == "fp32" else method}
    precision = autoprec.apply(recipe, model, optimizer)

    def step():
        precision.backward(sum(weight.float().sum() for weight in model.parameters()))
        precision.step()

    return precision, step


def ones():
    return nn.ParameterList(nn.Parameter(torch.ones(size)) for size in (40_000, 500, 500))


def test_rounding_is_right_on_average_and_keeps_special_values():
    generator = torch.Generator().manual_seed(0)
    rounded = round_stochastically(torch.full((100_000,), -1 - 2**-9), generator)
    assert rounded.unique().tolist() == [-1 - 2**-7, -1]
    assert rounded.double().mean().item() == pytest.approx(-1 - 2**-9, abs=5e-5)
    cuda_nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    special = round_stochastically(torch.cat([cuda_nan, torch.tensor([torch.inf, 0])]), generator)
    assert (special[0].isnan(), special[1:].tolist()) == (True, [torch.inf, 0])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("method", [None, *METHODS])
def test_updates_far_under_the_spacing_add_up(method, kind):
    def moved(precision):
        model = ones()
        _, step = stepper(model, kind(model.parameters(), 1e-4), method, precision=precision)
        for _ in range(100):
            step()
        return 1 - torch.cat(list(model)).double().mean().item()

    assert moved("bf16-true") == pytest.approx(moved("fp32") if method else 0, abs=2e-3)


@pytest.mark.parametrize(("method", "bytes_of_state"), [("stochastic", 4), ("compensated", 6)])
def test_state_stays_in_bf16_and_a_run_resumes_exactly(method, bytes_of_state):
    def start():
        model = ones()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        return model, optimizer, *stepper(model, optimizer, method)

    *parts, step = start()
    random_state = torch.get_rng_state()
    step(), step()
    saved = copy.deepcopy([part.state_dict() for part in parts])
    step()
    assert torch.equal(torch.get_rng_state(), random_state)
    state = (v for each in parts[1].state.values() for v in each.values() if v.ndim)
    assert sum(value.nbytes for value in state) == 41_000 * bytes_of_state

    *resumed, step = start()
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    step()
    assert all(map(torch.equal, resumed[0], parts[0]))


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "Adafactor", "Adagrad"])
def test_pieces_of_a_large_weight_take_the_optimizer_s_own_steps(kind):
    def trained(precision):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(3000, 16, sparse=kind == "Adagrad"), nn.Linear(16, 1))
        model.bfloat16().float()
        start = model[0].weight.detach().clone()
        method = None if precision == "fp32" else "compensated"
        recipe = {"precision": precision, "small_updates": method}
        optimizer = getattr(torch.optim, kind)(model.parameters(), 1e-3)
        step = autoprec.apply(recipe, model, optimizer)
        for _ in range(5):
            step.backward(model(torch.arange(3000)).float().square().mean())
            step.step()
        dropped = optimizer.state[model[0].weight].get("compensation", 0)
        return model[0].weight.float() + dropped - start

    own, true = trained("bf16-true"), trained("fp32")
    assert (own - true).norm() < 0.06 * true.norm()


def test_hooks_and_an_optimizer_with_a_count_of_its_own_see_one_step():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
            super().step()

    for kind in (torch.optim.SGD, Counting):
        model, seen = ones(), []
        optimizer = kind(model.parameters(), 0.5)
        optimizer.register_step_post_hook(lambda *_, m=model, s=seen: s.append(m[2][0].item()))
        stepper(model, optimizer, "stochastic")[1]()
        assert (seen, optimizer.param_groups[0].get("count", 1)) == ([0.5], 1)


def test_the_repair_holds_for_ten_times_the_trial(cases, project):
    case = cases / "gentle_sgd.py"
    result = autoprec.tune(case, target="a100", precision="bf16-true", progress=False)
    job = runpy.run_path(str(case))

    def learned(recipe):
        torch.manual_seed(1010)
        model = job["build_model"]()

        def loss():
            return sum(job["compute_loss"](model.float(), b).item() for b in job["val_data"]())

        first = loss()
        precision = autoprec.apply(recipe, model, job["build_optimizer"](model))
        with cuda_numerics(half=True, tf32=False):
            for batch in islice(cycle(job["train_data"]()), 10 * result.options.steps):
                precision.backward(job["compute_loss"](model, precision.cast(batch)))
                precision.step()
        return first - loss()

    fp32 = learned("fp32")
    assert learned(result.recipe) == pytest.approx(fp32, rel=0.01)
    assert learned("bf16-true") < 0.9 * fp32
