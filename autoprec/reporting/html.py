"""report.html: one self-contained file."""

from html import escape

from autoprec.core.results import TuneResult
from autoprec.reporting.text import tune_text


def report_html(result: TuneResult) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{escape(tune_text(result))}</pre>"
