"""Sections of text, tables and pictures, and the page that shows them."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from lightning_dlrom.storage import write_text


@dataclass(frozen=True)
class Table:
    """Rows under a header. As a string, it is aligned for a terminal. A page aligns it left if it `is_text`.

    >>> print(Table(["", "n"], [["POD", 16], ["GPR", None]]))
          n
    POD  16
    GPR   -
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_text: bool = False

    @property
    def cells(self) -> list[list[str]]:
        """The rows as text."""
        return [
            ["-" if x is None else f"{x:.4g}" if isinstance(x, float) else str(x) for x in row] for row in self.rows
        ]

    def __str__(self) -> str:
        rows = [list(self.header), *self.cells]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


@dataclass(frozen=True)
class Section:
    """A heading, then paragraphs, tables and PNG pictures in order."""

    title: str
    parts: Sequence[str | Table | bytes]


def write_report(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Write the page. It loads nothing from elsewhere, and all text in it is escaped."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda picture: base64.b64encode(picture).decode()
    environment.tests["table"] = lambda part: isinstance(part, Table)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    write_text(path, template.render(title=title, sections=sections))
