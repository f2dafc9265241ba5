"""Makes an ordinary training script of a model in `suites/`, the way in that most users take."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

# python train.py [STEPS] [SEED]
LOOP = """

if __name__ == "__main__":
    import itertools, sys, torch

    steps, seed = (int(word) for word in [*sys.argv[1:], *["600", "0"][len(sys.argv) - 1 :]])
    torch.manual_seed(seed)
    model = build_model()
    optimizer = build_optimizer(model)
    scheduler = build_scheduler(optimizer) if "build_scheduler" in dir() else None
    held_out = list(itertools.islice((val_data if "val_data" in dir() else train_data)(), 8))

    @torch.no_grad()
    def report():
        model.eval()
        losses = [compute_loss(model, batch).item() for batch in held_out]
        print("validation loss", sum(losses) / len(losses))
        if "evaluate" in globals():
            print("score", float(evaluate(model, held_out)))
        model.train()

    report()
    epochs = itertools.chain.from_iterable(train_data() for _ in itertools.count())
    for step, batch in enumerate(itertools.islice(epochs, steps), 1):
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if step % 60 == 0:
            report()
"""


def write_script(source: str, folder: Path) -> Path:
    (script := folder / "train.py").write_text(source + LOOP)
    return script


def metric_of(source: str) -> dict[str, str]:
    """As options of `tune`."""
    return {"maximize": "score"} if "def evaluate" in source else {}


@contextmanager
def warm_python():
    """A Python that has imported torch already. It changes no result, and saves much time."""
    server = Path(__file__).parents[1] / "tests" / "warm_python.py"
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, server, folder], **pipes) as process:
            yield process.stdout.readline().strip()
