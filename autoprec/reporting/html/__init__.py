"""report.html: one self-contained file, with no script and nothing to fetch."""

from autoprec.reporting.html.page import report_html

__all__ = ["report_html"]
