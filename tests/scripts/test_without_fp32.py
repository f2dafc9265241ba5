"""Jobs that cannot run in plain fp32."""

import pytest

import autoprec
from autoprec.jobs.baseline import load_baseline

KERNEL = """
from torch.utils.checkpoint import checkpoint

class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        assert x.itemsize == 2, "only fp16 and bf16"
        context.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        assert gradient.dtype == x.dtype
        return gradient * (x > 0)


class Picky(nn.Module):
    def forward(self, x):
        assert x.itemsize == 2
        return x.tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 4)
        self.picky = Picky()

    def forward(self, x):
        block = lambda x: Kernel.apply(self.first(x))
        return self.last(checkpoint(block, x, use_reentrant=False) + self.picky(self.first(x)))


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
"""
LOOP = """
for step in range(40):
    x, y = batch()
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
"""


def test_the_reference_is_fp32_around_a_kernel_that_takes_only_half(script, tune, project):
    result = tune(script(LOOP, KERNEL), "bf16-mixed", steps=12)
    assert (result.status, result.recipe.keep_fp32) == ("recommended", ())
    assert 1e-4 < result.evidence.gradient_error < 0.05  # so the reference was not bf16 itself
    assert any("fp32 around Kernel" in note for note in result.main_notes)
    assert load_baseline(project / result.baseline).half_only == ("Kernel", "Picky")


# They stand in for a card: the first has no room for fp32 activations, the second for fp32 weights.
NO_ROOM = {
    "activations in host memory": """
def need_room(module, inputs, output):
    is_offloaded = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if output.itemsize == 4 and output.requires_grad and not is_offloaded:
        raise torch.OutOfMemoryError("CUDA out of memory")

model = network()
""",
    "in the script's 16 bits": """
model = network().bfloat16()
stored = model[0].weight

def need_room(module, inputs, output):
    if stored.itemsize == 4:
        raise torch.OutOfMemoryError("CUDA out of memory")
""",
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("way", "mode"), list(zip(NO_ROOM, ("bf16-mixed", "bf16-true"), strict=True))
)
def test_where_fp32_does_not_fit_the_widest_reference_that_does_is_used(script, tune, way, mode):
    set_up = NO_ROOM[way] + "model[0].register_forward_hook(need_room)\n"
    set_up += "optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)"
    result = tune(script(LOOP, set_up), mode, steps=12)
    assert result.status == "recommended"
    assert result.evidence.gradient_error > 1e-4
    assert any(way in note for note in result.main_notes)


LORA = """
class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = network().bfloat16().requires_grad_(False)
        self.adapter = nn.Linear(16, 4).bfloat16()

    def forward(self, x):
        return self.base(x.to(self.base[0].weight.dtype)) + self.adapter(x)


model = Adapted()
optimizer = torch.optim.Adam(model.adapter.parameters(), lr=5e-3)
before = model.base[0].weight.clone()
model.base[0].register_forward_hook(lambda _, __, output: print(output.dtype))
"""


@pytest.mark.parametrize(("mode", "dtype"), [("fp16-mixed", "float16"), ("fp32", "float32")])
def test_a_frozen_base_keeps_its_bits_and_is_evaluated_as_written(script, run, mode, dtype):
    loop = """
    x, y = batch()
    F.cross_entropy(model(x.bfloat16()), y).backward()
    optimizer.step()
    with torch.no_grad():
        model.eval()(x.bfloat16())
    print(*{w.dtype for w in model.base.parameters()}, torch.equal(model.base[0].weight, before))
    """
    printed = run({"precision": mode}, script(loop, LORA)).stdout.split()
    assert printed == [f"torch.{dtype}", "torch.bfloat16", "torch.bfloat16", "True"]


def test_a_script_with_a_half_base_is_not_said_to_train_in_fp32(script):
    set_up = """
    model = nn.Sequential(network(16, 16).bfloat16().requires_grad_(False), nn.Linear(16, 4))
    model[0].register_forward_pre_hook(lambda base, x: x[0].to(base[0].weight.dtype))
    model[0].register_forward_hook(lambda _, __, output: output.float())
    optimizer = torch.optim.Adam(model[1].parameters(), lr=5e-3)
    """
    assert autoprec.estimate(script(set_up=set_up), target="a100").today == "bf16-mixed"


def test_a_model_that_device_map_has_spread_is_refused(script, tune):
    set_up = """
    model = network()
    model.hf_device_map = {"0": 0, "3": "cpu"}
    optimizer = torch.optim.Adam(model.parameters())
    """
    with pytest.raises(
        autoprec.AutoprecError, match="device_map has spread Sequential over 0, cpu"
    ):
        tune(script(set_up=set_up))
