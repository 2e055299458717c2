"""The record of what a run decided for its user."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Choice:
    """One automatic decision. A run prints it in a line, and saves it under `choices` in `metrics.json`.

    Attributes:
        value: What was chosen, as plain numbers, text, lists or dicts.
        reason: Why, as a phrase.
        option: The command line's option that sets it instead.
    """

    value: Any
    reason: str
    option: str


Choices = dict[str, Choice]
"""Choices by name."""
