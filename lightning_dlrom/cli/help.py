"""What `SUBCOMMAND --help` prints: the options that people use first. `--help_all` prints the parser's own list.

To show another option, add a line to `SECTIONS`. The arguments of a workflow and of a problem need none: they are
shown with the words of their docstrings.
"""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

HELP, FULL_HELP = ("-h", "--help"), ("--help_all", "--help-all")
WIDTH, MARGIN = 80, 30
# A problem with more arguments than this would push the rest off the page.
MOST_OF_A_PROBLEM = 8

_TRAIN = ("fit", "compare", "study")
_USE_SNAPSHOTS = ("generate", "advise", *_TRAIN)
_SOLVE = (*_USE_SNAPSHOTS, "uq", "invert")


class Section(NamedTuple):
    """A heading, the subcommands that show it, and each option as "--name VALUE" with what it does.

    An option that a program lacks is left out: a recipe has no `--data.inputs`, and `dlrom` no `--data.workers`.
    Sections with the same heading are shown as one.
    """

    heading: str
    commands: Sequence[str]
    options: dict[str, str]


SECTIONS = [
    Section(
        "Solving",
        _USE_SNAPSHOTS,
        {"--data.n_snapshots K": "Solve the PDE for at most this many inputs, test set included."},
    ),
    Section(
        "When solves are few",
        _TRAIN,
        {
            "--data.teacher NAME": "A cheap stand-in for the solver, which makes more training data when solves are "
            "few. auto takes the best one if it helps; none turns it off.",
            "--data.n_labels N": "The most samples that the teacher adds.",
            "--data.coarse OPTIONS": "A cheaper version of the problem that may teach, by the options that differ, as "
            "in --data.coarse.cells 25.",
            "--data.low_fidelity_inputs FILE[:KEY]": "The inputs of a second set, from a cheaper solver, to teach.",
            "--data.low_fidelity_outputs FILE[:KEY]": "Its solutions, on any mesh or grid.",
        },
    ),
    Section(
        "Solving",
        _SOLVE,
        {
            "--data.workers N": "Processes that solve; by default one for each core.",
            "--data.cache_dir FOLDER": "Where solves are kept for later runs; by default your cache folder.",
        },
    ),
    Section(
        "Snapshots (inputs with their solutions)",
        _USE_SNAPSHOTS,
        {
            "--data.inputs FILE[:KEY]": "The solver's inputs, one for each case: an array, a table, or a folder with a "
            "file for each case.",
            "--data.outputs FILE[:KEY]": "Its solutions, in the same way.",
            "--data.groups FILE[:KEY]": "A label for each sample. Equal labels are never split between training and "
            "test.",
            "--data.points FILE[:KEY]": "The mesh's points in each sample, if the shape varies.",
            "--data.mesh FILE": "The mesh on which the solutions lie; for a recipe, in place of its own.",
            "--data.snapshots FOLDER": "Use a set that `generate` made.",
            "--data.skip_failed true": "Go on without the samples whose solves failed.",
        },
    ),
    Section(
        "Training",
        _TRAIN,
        {
            "--model.latent_dim N": "How many numbers the surrogate squeezes a solution into. auto takes the fewest "
            "that do not limit the error.",
            "--trainer.max_time TIME": "Train for this long, as DD:HH:MM:SS.",
            "--trainer.max_steps N": "Train for this many steps. With neither limit, the length is chosen for you.",
            "--trainer.accelerator KIND": "cpu or gpu; auto takes a GPU that works.",
            "--trainer.devices N": "How many GPUs or processes train.",
            "--wandb MODE": "Weights & Biases logs: offline, online or disabled. auto is offline, except in a sweep.",
        },
    ),
]
_FOR_ALL = {
    "--run_dir FOLDER": "Where results go; by default a new folder under runs/. A stopped run resumes in its folder.",
    "--overwrite": "Replace files that are in the way.",
    "--config FILE": "Read options from YAML, such as a run's config.yaml.",
    "--print_config": "Print all options with their values, and stop.",
}


def short_help(
    parser: argparse.ArgumentParser, command: str, own: Sequence[str], given: Mapping[str, Any], has_presets: bool
) -> str:
    """The page for a subcommand.

    Args:
        parser: Has all its options.
        command: Its name.
        own: The arguments of its workflow that are options.
        given: The values that presets give, by dotted name. They are shown in place of the defaults.
        has_presets: Whether the recipe has any to choose from.
    """
    actions = {flag: action for action in parser._actions for flag in action.option_strings}

    def from_docstrings(flags: Sequence[str]) -> dict[str, str]:
        return {f"{flag} {_value_name(actions[flag])}": _words(actions[flag]) for flag in flags}

    def lines(heading: str, options: Mapping[str, str]) -> list[str]:
        entries = []
        for usage, words in options.items():
            if (action := actions.get(usage.split()[0])) is not None:
                entries += _entry(usage, words, given.get(action.dest, action.default))
        return ["", f"{heading}:", *entries] if entries else []

    of_problem = [flag for flag in actions if flag.startswith("--problem.") and not flag.endswith((".help", "+"))]
    sections = {
        "The problem": from_docstrings(
            ["--preset"] * has_presets + of_problem[:MOST_OF_A_PROBLEM] if command in _SOLVE else []
        ),
        f"Options of `{command}`": from_docstrings([f"--{name}" for name in own]),
    }
    for section in SECTIONS:
        if command in section.commands:
            sections.setdefault(section.heading, {}).update(section.options)

    page = [parser.format_usage(), *textwrap.wrap(parser.description or "", WIDTH)]
    for heading, options in {**sections, "The run": _FOR_ALL}.items():
        page += lines(heading, options)
    return "\n".join([*page, "", f"These are the main options. `{command} --help_all` lists every one."])


def _entry(usage: str, words: str, default: object) -> list[str]:
    """An option in two columns. A long name takes a line to itself."""
    is_unset = default is False or default in (-1, argparse.SUPPRESS)  # Lightning's "no limit" is −1.
    if not is_unset and isinstance(default, int | float | str):
        words += f" (default: {'true' if default is True else default})"
    first, *rest = textwrap.wrap(words.strip(), WIDTH - MARGIN, break_on_hyphens=False) or [""]
    head = f"  {usage}  "
    top = [head.ljust(MARGIN) + first] if len(head) <= MARGIN else [head, " " * MARGIN + first]
    return [line.rstrip() for line in (*top, *(" " * MARGIN + line for line in rest)) if line.strip()]


def _value_name(action: argparse.Action) -> str:
    """The choices, if they are few, or else a placeholder."""
    choices = str(action.metavar or "")
    return choices if choices.startswith("{") and len(choices) < MARGIN else "VALUE"


def _words(action: argparse.Action) -> str:
    words = (action.help or "").replace("%%", "%")
    return "" if words == "_EMPTY_HELP_" else words
