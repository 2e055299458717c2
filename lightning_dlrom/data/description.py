"""The few lines in which a run says how it read the data."""

import logging
from pathlib import Path

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data.pairing import OPTION
from lightning_dlrom.data.pairs import ROLES, Pairs
from lightning_dlrom.data.readers.source import Samples, Source, some
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Space

log = logging.getLogger(__name__)

_NORM_OPTIONS = "--data.mesh, --data.mass"


def describe(pairs: Pairs, input_space: Space, output_space: Space, given_norm: str | None) -> Choices:
    """The record of the samples, their fields and mesh, the norm, the pairing, and all that was left out.

    Args:
        pairs: What was read.
        input_space: The space of an input.
        output_space: The space of an output.
        given_norm: What the user gave for the norm, as a phrase.
    """
    choices: Choices = {}
    for role, own, both, space in zip(ROLES, pairs.own, pairs.both, (input_space, output_space), strict=True):
        source, axis = own.parts[0]
        reason = [_content(space), f"from {_origin(source, axis)}", *source.notes]
        choices[role] = Choice(_size(len(own), space.shape), "; ".join(reason), f"--data.{role}")
        for test, test_axis in both.parts[1:]:
            reason = [f"from {_origin(test, test_axis)}", *test.notes]
            choices[f"test {role}"] = Choice(
                f"{test.shape[test_axis]} samples", "; ".join(reason), f"--data.test_{role}"
            )
    choices["norm"] = _norm(output_space, given_norm)
    for name, pairing in zip(("pairing", "test pairing"), pairs.pairings, strict=False):
        if name == "pairing" or pairing.order is not None or pairs.pairings[0].order is not None:
            choices[name] = Choice(f"by {pairing.by}", pairing.reason, OPTION)
    return choices


def describe_stored(snapshots: Snapshots, folder: Path) -> Choices:
    """The same for a set that `generate` made."""
    choices = {
        role: Choice(
            _size(len(side.rows), side.space.shape), f"{_content(side.space)}; from {folder}", "--data.snapshots"
        )
        for role, side in zip(ROLES, (snapshots.inputs, snapshots.outputs), strict=True)
    }
    return {**choices, "norm": Choice("as stored", "that of the set's space", "--data.snapshots")}


def announce_read(samples: Samples) -> None:
    """Log how the inputs of a prediction were read."""
    source, axis = samples.parts[0]
    columns = [f"columns {some(source.columns)}"] if source.columns else []
    phrases = [_size(len(samples), samples.shape), *columns, f"from {_origin(source, axis)}", *source.notes]
    log.info("Inputs: %s", "; ".join(phrases))


def _size(count: int, shape: tuple[int, ...]) -> str:
    return f"{count} sample{'s' * (count != 1)} of shape {shape}"


def _origin(source: Source, axis: int) -> str:
    if source.cases is not None:
        return f"{source.name}, cases {source.cases[0]} to {source.cases[-1]}"
    return f"{source.name}, along axis {axis}" if source.axis is None or axis else source.name


def _content(space: Space) -> str:
    """The fields of a space, and what they lie on."""
    names, several = some(list(space.fields)), "s" * (len(space.fields) > 1)
    if space.element == "parameters":
        return f"parameter{several} {names}"
    field = max(space.fields.values(), key=lambda field: len(field.nodes))
    times, components, nodes = field.dofs.shape
    if field.cells is not None:
        place = f"in {nodes} cells of a mesh" if field.degree == 0 else f"at {nodes} nodes of a mesh"
    elif field.grid is not None:
        place = f"on a grid of {' x '.join(map(str, field.grid))}"
    else:
        place = f"at {nodes} points"
    more = [f"{components} components"] * (components > 1 and not several) + [f"{times} times"] * (times > 1)
    return f"field{several} {names} {place}" + (f", with {' and '.join(more)}" if more else "")


def _norm(space: Space, given: str | None) -> Choice:
    if given is not None:
        return Choice("weighted", f"by {given}", _NORM_OPTIONS)
    if any(field.cells is not None for field in space.fields.values()):
        return Choice("weighted", f"by the mass matrix of the outputs' own mesh ({space.element})", _NORM_OPTIONS)
    return Choice("uniform weights", "no mesh or mass matrix was given", _NORM_OPTIONS)
