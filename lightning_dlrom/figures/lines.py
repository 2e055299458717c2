"""Curves on shared axes."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, FuncFormatter, NullFormatter

PLAIN_TEXT = {"text.parse_math": False, "font.size": 9}


@dataclass(frozen=True)
class Curve:
    """Points (x, y) with a label, and a matplotlib format such as "o-"."""

    label: str
    x: Any
    y: Any
    style: str = "-"


def png(figure: Figure) -> bytes:
    """The picture of a figure."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


@matplotlib.rc_context(PLAIN_TEXT)  # type: ignore[arg-type]
def curves(lines: Sequence[Curve], xlabel: str, ylabel: str, log: str = "xy") -> bytes:
    """Curves on shared axes as a PNG; `log` names the logarithmic axes."""
    figure = Figure(figsize=(6.8, 3.6))
    figure.subplots_adjust(0.12, 0.13, 0.98, 0.97)
    axes = figure.subplots()
    for line in lines:
        y = np.asarray(line.y, float)
        axes.plot(line.x, np.where(y > 0, y, np.nan) if "y" in log else y, line.style, label=line.label, markersize=5)
    if "x" in log:
        is_whole = all(np.asarray(line.x).dtype.kind == "i" for line in lines)  # Such as n, or solves.
        axes.set_xscale("log", base=2 if is_whole else 10)
        axes.xaxis.set_minor_formatter(NullFormatter() if is_whole else _minor_labels(axes.get_xlim()))
        axes.xaxis.set_major_formatter("{x:g}")
    if "y" in log and any((np.asarray(line.y, float) > 0).any() for line in lines):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_minor_labels(axes.get_ylim()))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return png(figure)


def _minor_labels(limits: tuple[float, float]) -> Formatter:
    """A logarithmic axis of few decades needs labels between the powers of ten."""
    decades = np.ptp(np.log10(limits))
    digits = "23456789" if decades < 0.7 else "25" if decades < 2 else ""
    return FuncFormatter(lambda x, _: f"{x:g}" if decades < 0.3 or f"{x:e}"[0] in digits else "")
