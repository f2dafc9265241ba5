"""Which op a CUDA device-side assert came from. CUDA reports it later, and kills the process."""

from typing import ClassVar

from autoprec.diagnosis.replay import replay
from autoprec.recipes.knobs import Problem
from autoprec.recipes.recipe import Recipe
from autoprec.tracing.tracer import Op
from autoprec.trials.context import WorkerContext
from autoprec.trials.task import Task
from autoprec.verdict.findings import Diagnosis, Finding

_INDEXING = ("embedding", "index", "gather", "scatter", "take", "nll_loss", "_embedding_bag")


class FindAssert(Task[Diagnosis]):
    """Looks through one step in fp32 for an op whose assert a lower precision could trip."""

    answer_type: ClassVar = Diagnosis
    recipe: Recipe

    def execute(self, context: WorkerContext) -> Diagnosis:
        with context.numerics(self.recipe.twin):
            ops = replay(context.sample_steps(self.recipe.twin, 1)[0], None).ops
        indexing = [op for op in ops if op.selectors and op.name.startswith(_INDEXING)]
        if indexing:
            return self._of_index(indexing[0])
        if op := next((op for op in ops if op.name == "binary_cross_entropy"), None):
            why = "which asserts that its input is from 0 to 1, as NaN is not"
            return Diagnosis(findings=(self._finding(op, why, "Use BCEWithLogitsLoss."),))
        return Diagnosis()

    def _of_index(self, op: Op) -> Diagnosis:
        maker = op.selectors[0]
        why = f"whose index is made from the result of {maker.name}, and may round out of range"
        finding = self._finding(op, why, f"At {maker.source}, compute the index in fp32.")
        if not maker.module or maker.module in self.recipe.keep_fp32:
            return Diagnosis(findings=(finding,))
        remedy = self.recipe.replace(keep_fp32=(*self.recipe.keep_fp32, maker.module))
        return Diagnosis(findings=(finding,), remedies=(remedy,), problems=(Problem.IN_A_MODULE,))

    def _finding(self, op: Op, why: str, remedy: str) -> Finding:
        return Finding(
            cause="unsupported",
            precision=str(self.recipe.precision),
            phase="forward",
            module=op.module,
            op=op.name,
            source=op.source,
            message=f"a CUDA kernel failed an assert. The likely op is {op.name}, {why}.",
            remedy=remedy,
        )
