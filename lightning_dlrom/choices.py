"""The record of what a run decided for its user."""

import logging
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)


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


def announce(choices: Choices) -> None:
    """Log a line for each choice."""
    for name, choice in choices.items():
        title = name.replace("_", " ").capitalize()
        log.info("%s: %s; %s (%s)", title, in_words(choice.value), choice.reason, choice.option)


def in_words(value: Any) -> str:
    """A choice's value as text."""
    if isinstance(value, dict):
        return ", ".join(f"{name} {entry}" for name, entry in value.items())
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
