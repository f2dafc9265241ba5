"""A paired run differs from its reference in precision alone."""

import cloudpickle
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoprec import Recipe, Workload
from autoprec.cost.timing import ratio_with_interval
from autoprec.frontends.model_file.file_context import ModelFileContext
from autoprec.frontends.model_file.loop import ModelFileLoop
from autoprec.hardware.catalogue import find_gpu
from autoprec.jobs.options import Method
from autoprec.process.worker import Worker
from autoprec.trials.basic_tasks import Trial
from autoprec.trials.plan import Plan
from autoprec.trials.setup import Setup
from autoprec.verdict.measures import gap


@pytest.fixture
def train(model_file):
    workers = []

    def runs(source, *plans, emulated=True):
        setup = Setup(
            model_path=str(model_file(source)),
            method=Method(),
            device="cpu",
            emulated=find_gpu("a100").describe() if emulated else None,
        )
        workers.append(Worker(setup, hang_timeout=120))
        plans = [Plan(**{"recipe": Recipe(), "seed": 0, "steps": 30} | plan) for plan in plans]
        return [workers[-1].run(Trial(plan=plan)).answer for plan in plans]

    yield runs
    for worker in workers:
        worker.close()


FP32, FP16 = {"strict": True}, {"recipe": Recipe(precision="fp16-mixed")}


def test_a_dropout_whose_mask_depends_on_dtype_is_paired_all_the_same(train):
    source = """
        # CUDA's kernel takes its random numbers in an order that depends on the dtype.
        def draw_like_cuda(mask, p=0.5, *, generator=None):
            draws = torch.rand(mask.shape)
            return mask.copy_((draws.flip(-1) if mask.element_size() == 2 else draws) < p)

        library = torch.library.Library("aten", "IMPL")
        library.impl("bernoulli_.float", draw_like_cuda, "CPU")

        def build_model():
            return nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 4))
    """
    stock = {"soak": True}
    reference, paired, stock_fp32, stock_fp16 = train(
        source, FP32, FP16, stock, FP16 | stock, emulated=False
    )
    assert paired.fault is None
    assert paired.train_losses == pytest.approx(reference.train_losses, abs=0.01)
    assert len(stock_fp16.train_losses[:30]) == len(stock_fp32.train_losses) == 30
    assert stock_fp16.train_losses[:30] != pytest.approx(stock_fp32.train_losses, abs=0.01)


def test_a_skipped_batch_is_replayed_with_its_masks_and_statistics(train):
    source = """
        def build_model():
            hidden = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout()
            return nn.Sequential(*hidden, nn.Linear(32, 4))
    """
    overflowing = {"recipe": Recipe(precision="fp16-mixed").starting_at(2.0**32)}
    reference, run = train(source, FP32, overflowing)
    assert run.skips >= 10
    assert run.losses == pytest.approx(reference.losses, abs=2e-3)


def test_a_long_warm_up_does_not_hide_damage_that_comes_at_the_peak(train):
    source = """
        def build_optimizer(model):
            return torch.optim.SGD(model.parameters(), lr=300.0)

        def build_scheduler(optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, n / 2000) ** 2)
    """
    [run] = train(source, FP32)
    assert run.diagnosis.findings[0].cause == "divergence"


def test_the_reference_is_fp32_even_if_the_model_autocasts_by_itself(train):
    source = """
        def compute_loss(model, batch):
            with torch.autocast("cuda", torch.bfloat16):
                return F.cross_entropy(model(batch[0] + 300) - model(300 + 0 * batch[0]), batch[1])
    """
    reference, as_written = train(source, FP32, {})
    assert reference.losses[0] == as_written.losses[0]
    assert reference.train_losses[0] != pytest.approx(as_written.train_losses[0], rel=1e-3)
    assert gap(as_written, reference) != 0


def test_untrained_batch_norm_statistics_do_not_pass_for_learning(train):
    source = """
        class Raw(nn.Module):
            def forward(self, x):
                return 1000 * x

        def build_model():
            return nn.Sequential(Raw(), nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 4))
    """
    [reference] = train(source, FP32)
    assert reference.losses[0] < 2


class Syncs(TorchDispatchMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._local_scalar_dense.default
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "fp16-master"])
@pytest.mark.parametrize("soak", [False, True])
def test_a_step_waits_for_the_device_once(mode, soak, monkeypatch):
    workload = Workload(
        build_model=lambda: torch.nn.Linear(4, 1),
        train_data=lambda: [torch.randn(8, 4)] * 5,
        compute_loss=lambda model, x: model(x).float().square().mean(),
        build_optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
    )
    recipe = Recipe(precision=mode, clip_norm=1.0)
    recipe = recipe.starting_at(8.0) if recipe.loss_scale else recipe
    context = ModelFileContext(Setup(pickled_workload=cloudpickle.dumps(workload), device="cpu"))
    with context.lifetime:
        plan = Plan(recipe=recipe, seed=0, steps=6, soak=soak)
        built = context.build(recipe, 0)
        loop = ModelFileLoop(built, plan)
        syncs, tolist = Syncs(), torch.Tensor.tolist

        def counted_tolist(tensor):
            syncs.count += 1
            return tolist(tensor)

        monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)
        with syncs:
            for _ in range(4):
                loop._take_step()
    assert syncs.count == 4
    assert (loop._recorder.run.peak is not None) == (mode != "fp32")


def test_the_interval_of_a_ratio():
    assert ratio_with_interval([0.1, 2.0, 2.0, 2.0, 9.0]) == (2.0, (2.0, 2.0))
    ratio, (low, high) = ratio_with_interval([1.0, 2.0, 4.0])
    assert ratio == pytest.approx(2.0)
    # Student's t is 4.303 at two degrees of freedom.
    assert (low, high) == pytest.approx(
        (2 / 2 ** (4.303 / 3**0.5), 2 * 2 ** (4.303 / 3**0.5)), rel=1e-3
    )
