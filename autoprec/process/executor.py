"""Where tasks are sent. Each runs once, and its answer is remembered."""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, cast

import cloudpickle

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.files import shown, writing
from autoprec.core.records import Record
from autoprec.hardware.catalogue import find_gpu
from autoprec.hardware.devices import Hardware
from autoprec.hardware.gpu import NO_KERNELS
from autoprec.jobs.options import Options
from autoprec.jobs.outline import require_model_file
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import Numerics
from autoprec.jobs.script import Script
from autoprec.jobs.workload import Workload
from autoprec.process import inputs
from autoprec.process.journal import Journal
from autoprec.process.messages import AccidentError, Watch
from autoprec.process.pool import LocalPool, Pool, probe_machine
from autoprec.sandbox.scratch import scratch_folder
from autoprec.trials.allowances import Allowances, Saving
from autoprec.trials.basic_tasks import Inspect
from autoprec.trials.plan import Plan
from autoprec.trials.profile import Profile
from autoprec.trials.setup import Purpose, Setup
from autoprec.trials.task import Answer, Task
from autoprec.verdict.findings import Fault
from autoprec.verdict.runs import Run

Source = Path | Workload | Script
# A script does these for itself.
_NOT_FOR_SCRIPTS = ("accumulate", "checkpoint", "clip_norm", "trial_batch")


def name_of(source: Source) -> str:
    if isinstance(source, Script):
        return str(source)
    return source.name if isinstance(source, Workload) else shown(source)


def resolve_target(options: Options) -> tuple[Options, Hardware | None]:
    """The options with the target's name in its catalogue form, and that GPU."""
    if options.target is None:
        return options, None
    if options.device not in (None, "cpu"):
        raise AutoprecError("--target emulates a GPU on the CPU, so it cannot go with --device")
    gpu = find_gpu(options.target)
    return options.replace(target=gpu.id), gpu.describe()


def require_files(source: Source, options: Options) -> None:
    if isinstance(source, Script):
        source.require_runnable()
        for name in _NOT_FOR_SCRIPTS:
            if getattr(options, name) != Options.model_fields[name].default:
                flag = f"--{name.replace('_', '-')}"
                raise AutoprecError(f"{flag} is for model files; a script does that for itself")
        if options.cluster:
            raise AutoprecError(
                "--cluster sends a model file to other machines, but cannot send a script's data "
                "and environment; use --workers"
            )
    elif options.metric_names:
        raise AutoprecError(
            "--maximize and --minimize are for scripts; in a model file, define evaluate()"
        )
    files = [("model file", source), ("checkpoint", options.checkpoint)]
    for kind, path in files:
        if isinstance(path, Path | str) and not Path(path).is_file():
            problem = "is a folder" if Path(path).is_dir() else "does not exist"
            raise AutoprecError(f"the {kind} {shown(path)} {problem}")
    if isinstance(source, Path):
        require_model_file(source)


class Executor:
    def __init__(
        self,
        pool: Pool,
        setup: Setup,
        options: Options,
        progress: Progress,
        first_trial: Plan | None = None,
    ) -> None:
        self.method, self.emulated, self.progress = setup.method, setup.emulated, progress
        self.passes = 0
        """Every forward-and-backward pass that was run, for any purpose."""
        self.journal = Journal(None, "")
        self._pool, self._options = pool, options
        self.script = setup.script
        entry = Path(setup.script.folder, setup.script.entry) if setup.script else setup.model_path
        self._code = Path(entry).parent if entry else Path.cwd()
        self._sources: dict[str, str] = {}
        self._counting = threading.Lock()
        self._watch = _watch(options, progress)._replace(advance=self._advance)
        progress.stage("starting the script" if setup.script else "loading the model", 0)
        self.allowances = Allowances()
        try:
            self.profile = self._inspect(first_trial if setup.script else None)
        except AccidentError as accident:
            raise _with_wheel_advice(accident_in_fp32(accident.fault)) from None
        except AutoprecError as error:
            raise _with_wheel_advice(error) from None
        except OutOfTime:
            what = "in the script's first start" if setup.script else "while the model was loading"
            raise OutOfTime(f"the budget ran out {what}") from None
        self.allowances = self.allowances.replace(half_only=self.profile.half_only)
        self.method = self.method.replace(trial_batch=self.profile.trial_batch)
        for warning in () if self.emulated else self.hardware.warnings:
            progress.tell(f"warning: {warning}")

    def resume_from(self, path: Path) -> None:
        """Keep a journal there, and take up what an earlier run of the same job finished."""
        profile = self.profile
        job = (profile.fingerprint, profile.versions, profile.hardware.name, self.method)
        self.journal = Journal(path, repr(job), self._code, self._options.hang_timeout)

    @property
    def hardware(self) -> Hardware:
        """What the answers are for."""
        return self.emulated or self.profile.hardware

    @property
    def numerics(self) -> Numerics:
        return "emulated" if self.emulated else "native"

    def require_support(self) -> None:
        hardware, asked = self.hardware, self.method.precision
        if asked and all(hardware.precisions[mode] == "unavailable" for mode in asked):
            raise AutoprecError(
                f"the {hardware.name} cannot run {', '.join(asked)}. {' '.join(hardware.notes)} "
                "Use --target to answer for a GPU that can."
            )

    def save_memory(self) -> bool:
        """After a script has run out of it in fp32. Returns whether there is more to try."""
        if can := self.script is not None and self.allowances.saving < max(Saving):
            self.allowances = self.allowances.replace(saving=Saving(self.allowances.saving + 1))
        return can

    def has_answer(self, task: Task[Any]) -> bool:
        return self.journal.get(task.replace(allowances=self.allowances)) is not None

    def run(self, task: Task[Answer]) -> Answer:
        task = task.replace(allowances=self.allowances)
        answer = self.journal.get(task)
        if answer is None:
            fresh = self._perform(task, self._watch)
            self.journal.put(task, fresh, dict(self._sources))
            answer = self.journal.get(task) or fresh  # exactly what a resumed run would read
        if isinstance(answer, Fault):
            raise AccidentError(answer)
        return cast(Answer, answer)

    def prefetch(self, tasks: Iterable[Task[Any]]) -> None:
        """Put idle workers on tasks that are likely to be asked for.

        Decisions are still made one at a time, from `run`, so they never depend on how many
        workers there are. This returns when all are done, so timing has its device to itself.
        """
        size, abandoned = self._pool.size, threading.Event()
        if size == 1 or self.profile.ranks > 1:  # two launches would want the same port
            return
        wanted: list[Task[Any]] = []
        for task in (task.replace(allowances=self.allowances) for task in tasks):
            if task not in wanted and self.journal.get(task) is None:
                wanted.append(task)

        def check() -> None:
            self._watch.check()
            if abandoned.is_set():
                raise KeyboardInterrupt

        def fetch(task: Task[Any]) -> None:
            answer = self._perform(task, self._watch._replace(check=check))
            # Its neighbours may have taken the memory, so `run` gives it another go, alone.
            if not (isinstance(answer, Fault) and answer.kind == "out-of-memory"):
                self.journal.put(task, answer, dict(self._sources))

        with ThreadPoolExecutor(size) as threads:
            try:
                for future in [threads.submit(fetch, task) for task in wanted]:
                    future.exception()  # `run` raises it again if the task is ever needed
            finally:
                abandoned.set()

    def _inspect(self, first_trial: Plan | None) -> Profile:
        while True:
            try:
                return self.run(Inspect(first_trial=first_trial))
            except AccidentError as accident:
                if not (accident.fault.kind == "out-of-memory" and self.save_memory()):
                    raise

    def _perform(self, task: Task[Any], watch: Watch) -> Record:
        watch.check()
        outcome = self._pool.run(task, watch)
        for name, digest in outcome.sources.items():
            is_variable, is_data = name.startswith(inputs.VARIABLE), Path(name).is_absolute()
            may_differ = is_variable or (is_data and self._options.cluster)
            if may_differ and inputs.digest_of(name) != digest:
                continue  # a launcher has set it, or it is on another machine
            # A worker that started later has imported other code, and the runs would not compare.
            if self._sources.setdefault(name, digest) != digest and not is_data:
                raise AutoprecError(f"{name} changed during the run; run the command again")
        return _with_notes(outcome.answer, outcome.notes)

    def _advance(self, passes: int) -> None:
        with self._counting:
            self.passes += passes
            self.progress.advance(passes)


def _with_notes(answer: Record, notes: tuple[str, ...]) -> Record:
    """Those of the sandbox. What it denied is no fault of a recipe."""
    if isinstance(answer, Profile):
        return answer.replace(notes=(*answer.notes, *notes), sandbox_notes=notes)
    if not (notes and isinstance(answer, Run)):
        return answer
    detail = answer.fault.detail or "" if answer.fault and answer.fault.kind == "error" else ""
    if detail and (answer.recipe.is_plain_fp32 or "autoprec" in detail):
        raise AutoprecError("\n".join([detail, *notes]))
    return answer.replace(remarks=(*answer.remarks, *notes), sandbox_notes=notes)


def _watch(options: Options, progress: Progress) -> Watch:
    def check() -> None:
        if progress.stop.is_set():
            raise KeyboardInterrupt
        if options.budget and time.monotonic() > progress.started + options.budget:
            raise OutOfTime("the budget ran out")

    return Watch(check)


def accident_in_fp32(fault: Fault) -> AutoprecError:
    if fault.called_exit:
        return AutoprecError(fault.detail)
    return AutoprecError(f"in plain fp32, the model's process {fault.detail}")


def _with_wheel_advice(error: AutoprecError) -> AutoprecError:
    """For code that went to a GPU which this torch has no kernels for."""
    if not any(sign in str(error) for sign in NO_KERNELS):
        return error
    return AutoprecError("\n".join([*probe_machine(None).warnings[:1], str(error)]))


@contextmanager
def open_executor(
    source: Source,
    options: Options,
    emulated: Hardware | None,
    progress: Progress,
    purpose: Purpose = Purpose.TUNE,
    batch_size: int | None = None,
    first_trial: Plan | None = None,
) -> Iterator[Executor]:
    require_files(source, options)
    method = options.method
    if method.checkpoint:
        method = method.replace(checkpoint=str(Path(method.checkpoint).resolve()))
    setup = Setup(
        method=method,
        purpose=purpose,
        batch_size=batch_size,
        device=options.device,
        emulated=emulated,
        keep=tuple(map(_kept, options.keep)),
        allow_network=options.allow_network,
    )
    if isinstance(source, Path):
        setup = setup.replace(model_path=str(source.resolve()))
    elif isinstance(source, Workload):
        setup = setup.replace(pickled_workload=_pickled(source))
    with ExitStack() as stack:
        if isinstance(source, Script):
            script = source.revealed()
            setup = setup.replace(script=script, scratch=str(stack.enter_context(scratch_folder())))
        pool = stack.enter_context(closing(_pool(setup, options, progress)))
        yield Executor(pool, setup, options, progress, first_trial)


def _kept(spelling: str) -> str:
    path = Path(spelling).expanduser().resolve()
    if not path.exists():
        if path.suffix:
            raise AutoprecError(f"--keep {spelling} does not exist; give its folder, or create it")
        with writing(path):
            path.mkdir(parents=True)
    return str(path)


def _pool(setup: Setup, options: Options, progress: Progress) -> Pool:
    watch = _watch(options, progress)
    if options.cluster:
        from autoprec.process.cluster import ClusterPool

        progress.stage("waiting for the cluster's workers", 0)
        return ClusterPool(options.cluster, setup, options.hang_timeout, watch)
    return LocalPool(setup, options.workers, options.hang_timeout, watch)


def _pickled(workload: Workload) -> bytes:
    try:
        return bytes(cloudpickle.dumps(workload))
    except Exception as error:
        raise AutoprecError(
            f"the workload cannot be sent to a worker process ({error}); create open files, "
            "generators and the like inside its functions"
        ) from None
