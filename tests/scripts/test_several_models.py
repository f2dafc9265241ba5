"""GANs, teachers, moving averages, and losses that take unusual paths."""

GAN = """
generator, critic = network(16, 16), network(16, 1)
critic[0].weight.data *= 4e4
g_optimizer = torch.optim.Adam(generator.parameters(), 1e-3)
c_optimizer = torch.optim.Adam(critic.parameters(), 1e-3)
for step in range(1000):
    real, fake = 4 * batch()[0], generator(torch.randn(32, 16))
    between = torch.lerp(real, fake.detach(), torch.rand(32, 1)).requires_grad_()
    [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    c_optimizer.zero_grad()
    F.binary_cross_entropy(critic(real).sigmoid(), torch.ones(32, 1)).backward()
    (F.softplus(critic(fake.detach())).mean() + slope.square().mean()).backward()
    c_optimizer.step()
    g_optimizer.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    g_optimizer.step()
"""


def test_a_repair_names_the_model_that_it_is_in(script, tune):
    result = tune(script(GAN, ""))
    assert result.status == "recommended"
    assert (result.findings[0].module, result.recipe.keep_fp32) == ("critic.0", ("critic.0",))
    assert len(result.curves.reference.curves) == 2


def test_a_frozen_teacher_is_repaired_by_its_own_name(script, tune):
    loop = """
    teacher = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.Linear(64, 4)).eval()
    teacher[0].weight.data *= 1e5
    for step in range(1000):
        x, _ = batch()
        with torch.no_grad():
            target = teacher(x).softmax(1)
        optimizer.zero_grad()
        F.cross_entropy(model(x), target).backward()
        optimizer.step()
    """
    result = tune(script(loop))
    assert result.recipe.keep_fp32 == ("teacher.0",)
    assert result.findings[0].phase == "forward"


def test_a_loss_by_way_of_hooks_attributes_and_checkpoints_is_replayed(script, tune):
    set_up = """
    from torch.utils.checkpoint import checkpoint

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -gradient)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.norm, self.head = network(16, 8), nn.BatchNorm1d(8), nn.LazyLinear(4)

        def forward(self, x):
            hidden = self.norm(checkpoint(self.body, x, use_reentrant=False))
            self.penalty = hidden.float().square().mean()
            return {"logits": self.head(F.dropout(hidden, 0.1))}

    model, features = Net(), {}
    model.norm.register_forward_hook(lambda _, inputs, output: features.update(norm=output))
    temperature = torch.ones((), requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), temperature], lr=5e-3)
    """
    loop = """
    for step in range(1000):
        x, y = batch()
        logits = model(x)["logits"] / temperature
        logits[:, 0].mul_(0.5)
        loss = torch.zeros(())
        loss += F.cross_entropy(F.dropout(logits, 0.1), y) + 0.1 * model.penalty
        loss += 0.01 * Reverse.apply(features["norm"]).float().abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """
    result = tune(script(loop, set_up))
    assert (result.status, result.recipe.keep_fp32) == ("recommended", ())
    assert 0 < result.evidence.gradient_error < 0.01
    assert "rests on" not in result.summary


def test_a_pass_that_cannot_be_replayed_leaves_the_verdict_to_the_curve(script, tune):
    set_up = """
    class Net(nn.Sequential):
        def forward(self, x):
            stash.append(super().forward(x))
            return stash[-1].detach()

    model, stash = Net(*network()), []
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    loop = """
    for step in range(1000):
        x, y = batch()
        model(x)
        optimizer.zero_grad()
        F.cross_entropy(stash.pop().float(), y).backward()
        optimizer.step()
    """
    result = tune(script(loop, set_up))
    assert (result.status, result.evidence.gradient_error) == ("recommended", None)
    assert "rests on the learning curve alone" in result.summary


def test_a_policy_that_draws_its_own_actions_is_not_called_unrepeatable(script, tune):
    loop = """
    state = torch.zeros(512, 16)
    for step in range(1000):
        policy = torch.distributions.Categorical(logits=model(state))
        action = policy.sample()
        optimizer.zero_grad()
        (-policy.log_prob(action) * (1 + (action == 0))).mean().backward()
        optimizer.step()
        state = torch.randn(512, 16) + action.float().mean().item()
    """
    result = tune(script(loop), "bf16-mixed")
    assert result.status == "recommended"
    assert "the model makes its own data" in result.summary


def test_a_torchscript_model(script, tune):
    set_up = """
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(16), *network()))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    result = tune(script(set_up=set_up))
    assert (result.status, result.evidence.performance.reduced_share) == ("recommended", 1)


def test_an_optimizer_that_only_wraps_the_one_that_steps(script, tune):
    set_up = """
    model = network()
    wrapper = torch.optim.Optimizer(model.parameters(), {})
    optimizer = torch.optim.Adam(wrapper.param_groups, lr=5e-3)
    """
    assert tune(script(set_up=set_up)).status == "recommended"


def test_a_half_activation_that_the_script_takes_from_a_hook_needs_no_repair(script, tune):
    loop = """
    model[0].register_forward_hook(lambda module, _, output: setattr(module, "kept", output))
    for step in range(1000):
        x, y = batch()
        loss = F.cross_entropy(model(x), y)
        loss += 1e-3 * (model[0].kept @ torch.ones(32, 2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """
    result = tune(script(loop))
    assert (result.findings, result.recipe.keep_fp32) == ((), ())
    assert any(row.gradient_error for row in result.candidates)
