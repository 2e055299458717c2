"""Plots from arrays. They use no pyplot state, and no text in them is read as markup."""

from lightning_dlrom.figures.lines import Curve, curves
from lightning_dlrom.figures.panels import Case, cases, fields

__all__ = ["Case", "Curve", "cases", "curves", "fields"]
