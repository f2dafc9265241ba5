"""Results for a terminal, in 100 columns."""

import logging
import shlex
import textwrap
from collections.abc import Sequence

import yaml
from tabulate import tabulate

from autoprec.core.wording import counted, percent, times
from autoprec.hardware.devices import Hardware
from autoprec.jobs.baseline import Baseline
from autoprec.jobs.results import (
    BaselineCheck,
    CandidateRow,
    CheckResult,
    DiagnoseResult,
    Numerics,
    SuiteResult,
    TuneResult,
)
from autoprec.recipes.formats import FP16
from autoprec.recipes.modes import Mode
from autoprec.reporting.cells import CHECK_HEADERS, candidate_table, check_row
from autoprec.reporting.prose import WIDTH, bullets, paragraph, sections
from autoprec.verdict.findings import Finding

_MOST_FINDINGS = 4


def tune_text(result: TuneResult) -> str:
    """The short answer, unless the `autoprec` logger is at INFO, as under `--verbose`."""
    title = _title(result.model, result.hardware, result.numerics)
    replaced = bullets("Since the baseline that this replaces", result.replaced)
    if logging.getLogger("autoprec").isEnabledFor(logging.INFO):
        return sections(
            title,
            _candidates(result.candidates),
            paragraph(result.summary),
            bullets("Changed", result.changes),
            bullets("Shown", result.shown),
            _findings(result.findings, "Findings, from the trials that failed"),
            bullets("Notes", result.notes),
            replaced,
            _where_next(result, Baseline=result.baseline, Report=result.report, Study=result.study),
        )
    return sections(
        f"{title}\n{_candidates(_main_rows(result), brief=True)}",
        paragraph(result.summary),
        "\n".join(
            filter(None, [bullets("Changed", result.changes), bullets("Notes", result.main_notes)])
        ),
        "" if result.recipe else _findings(result.findings, "Cause", most=1),
        replaced,
        _where_next(result, Details=result.report and f"{result.report}, or --verbose"),
    )


def _main_rows(result: TuneResult) -> list[CandidateRow]:
    """The first for each mode that could run or was asked for, today's, and the winner."""
    first = {row.precision: row for row in reversed(result.candidates) if row.status != "today"}
    return [
        row
        for row in result.candidates
        if row.status in ("recommended", "today") or row is first[row.precision]
        if row.status != "unavailable" or row.precision in result.options.precision
    ]


def _where_next(result: TuneResult, **lines: str | None) -> str:
    if result.baseline:
        label, command = ("To train", "run") if result.command else ("To apply", "show")
        lines[label] = shlex.join(["autoprec", command, result.baseline])
    return "\n".join(f"{label + ':':<10}{text}" for label, text in lines.items() if text)


def speeds_text(candidates: Sequence[CandidateRow]) -> str:
    costs = [(row.performance.step_ms, row) for row in candidates if row.performance]
    fastest = {row.precision: row for _, row in sorted(costs, key=lambda cost: -cost[0])}
    columns, rows = candidate_table([fastest[m] for m in Mode if m in fastest], brief=True)
    return _table([column.header for column in columns[:-1]], [row[:-1] for row in rows])


def suite_text(result: SuiteResult) -> str:
    rows = []
    for job in result.jobs:
        recipe = job.result and job.result.recipe
        detail = job.error or (job.result.summary if job.result else "")
        rows.append([job.name, job.status, recipe.precision if recipe else "", detail])
    details = (tune_text(job.result) for job in result.jobs if job.result)
    overview = _table(["job", "status", "precision", "detail"], rows, figures=False)
    return f"\n\n{'=' * WIDTH}\n\n".join([*details, overview])


def baseline_text(baseline: Baseline, model: str | None) -> str:
    evidence = baseline.evidence
    steps = max(evidence.paired_steps, evidence.soak_steps)
    shown = [f"Finite on {counted(evidence.seeds, 'seed')}, for up to {counted(steps, 'step')}."]
    if evidence.gradient_error is not None:
        shown.append(
            f"On the same step, gradients within {percent(evidence.gradient_error)} of fp32's."
        )
    if evidence.gap is not None:
        scatter = evidence.gap_scatter
        beside = "" if scatter is None else f", where fp32's own scatter is {percent(scatter)}"
        shown.append(
            f"Gap to fp32 {percent(evidence.gap)}{beside}; final "
            f"{'training' if baseline.script else 'validation'} loss "
            f"{evidence.final_loss:.4g} against fp32's {evidence.fp32_final_loss:.4g}."
        )
    return sections(
        _title(
            str(baseline.script or model or "A Python workload"),
            baseline.hardware,
            baseline.numerics,
        ),
        _candidates(baseline.candidates),
        paragraph(baseline.summary),
        bullets("Changed", baseline.changes),
        bullets("Shown", shown),
    )


def diagnose_text(result: DiagnoseResult) -> str:
    scanned = [
        [
            f"{batch.data} {batch.batch}",
            f"{batch.peak:,.0f}" if batch.peak else "",
            times(FP16.largest / batch.peak) if batch.peak and batch.finite else "not finite",
            batch.module or "",
        ]
        for batch in result.scanned
    ]
    fix = result.fix and yaml.safe_dump(result.fix.to_dict(), sort_keys=False, allow_unicode=True)
    return sections(
        _title(result.model, result.hardware, result.numerics),
        paragraph(f"{result.status.capitalize()}. {result.summary}"),
        _findings(result.findings),
        _table(["batch", "largest fp16 value", "headroom", "module"], scanned),
        f"Tested fix:\n{textwrap.indent(fix.rstrip(), '  ')}" if fix else "",
        bullets("Notes", result.notes),
    )


def check_text(result: CheckResult) -> str:
    statuses = [baseline.status for baseline in result.baselines]
    tally = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    skipped = sum(check.status == "skipped" for check in result.checks)
    closing = f"Baselines: {tally}." + (f" {counted(skipped, 'check')} skipped." if skipped else "")
    return sections(*map(baseline_check_text, result.baselines), closing)


def baseline_check_text(result: BaselineCheck) -> str:
    if result.error:
        return f"{result.baseline}: error\n{textwrap.indent(result.error, '  ')}"
    emulated = ", emulated" if result.numerics == "emulated" else ""
    return sections(
        paragraph(
            f"{result.baseline} ({result.precision} on the {result.hardware}{emulated}): "
            + result.status
            + (", evidence updated" if result.updated else "")
        ),
        _table(CHECK_HEADERS, [check_row(check) for check in result.checks]),
        _findings(result.findings),
        bullets("Notes", result.notes),
        f"Undo the change, or accept it with:\n  {result.mend}" if result.mend else "",
    )


def probe_text(hardware: Hardware) -> str:
    facts = [
        hardware.device or "from the catalogue",
        hardware.compute_capability and f"compute capability {hardware.compute_capability}",
        hardware.kind == "cuda"
        and ("Tensor Cores" if hardware.tensor_cores else "no Tensor Cores"),
        hardware.memory_gib and f"{hardware.memory_gib:.3g} GiB",
    ]
    rows = [[str(mode), str(support)] for mode, support in hardware.precisions.items()]
    return sections(
        paragraph(f"{hardware.name} ({', '.join(fact for fact in facts if fact)})"),
        _table(["precision", "support"], rows, figures=False),
        bullets("Notes", hardware.notes),
        bullets("Warnings", hardware.warnings),
    )


def _title(model: str, hardware: Hardware, numerics: Numerics) -> str:
    how = " (arithmetic emulated on the CPU)" if numerics == "emulated" else ""
    return paragraph(f"{model} on the {hardware.name}{how}")


def _candidates(candidates: Sequence[CandidateRow], *, brief: bool = False) -> str:
    columns, rows = candidate_table(candidates, brief=brief)
    return _table([column.header for column in columns], rows)


def _table(headers: list[str], rows: list[list[str]], *, figures: bool = True) -> str:
    """The last column is wrapped into whatever width the others leave."""
    if not rows:
        return ""
    widths = [
        max(len(line) for cell in column for line in cell.split("\n"))
        for column in zip(headers, *rows, strict=True)
    ]
    room = max(12, WIDTH - sum(width + 2 for width in widths[:-1]))
    cells = [[*row[:-1], textwrap.fill(row[-1], room, break_on_hyphens=False)] for row in rows]
    middle = ["right" if figures else "left"] * (len(headers) - 2)
    # Given as headers, tabulate would pad each column by two more.
    lines = tabulate(
        [headers, *cells],
        tablefmt="plain",
        colalign=["left", *middle, "left"],
        disable_numparse=True,
    ).splitlines()
    lines.insert(max(header.count("\n") + 1 for header in headers), "-" * max(map(len, lines)))
    return "\n".join(line.rstrip() for line in lines)


def _findings(
    findings: Sequence[Finding], title: str = "Findings", most: int = _MOST_FINDINGS
) -> str:
    if not findings:
        return ""
    lines = [f"{title}:"]
    for finding in findings[:most]:
        heading = " in ".join(filter(None, [finding.cause, finding.precision]))
        lines.append(paragraph(": ".join(filter(None, [heading, finding.place])), "  - "))
        lines += [paragraph(text, "    ") for text in (finding.message, finding.remedy) if text]
    if len(findings) > most:
        lines.append(f"  ...and {len(findings) - most} more, which --json lists.")
    return "\n".join(lines)
