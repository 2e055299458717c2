"""One self-contained HTML page of a run's results."""

from lightning_dlrom.report.page import Section, Table, write_report

__all__ = ["Section", "Table", "write_report"]
