"""Reads a user's inputs and outputs, finds the axes that count their samples, and puts each output by its input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_dlrom.data.columns import matched, settled, with_labels_of
from lightning_dlrom.data.layout import counts_differ, facing, matching_axis, sample_axes
from lightning_dlrom.data.pairing import Pairing, pair
from lightning_dlrom.data.readers import Source, read
from lightning_dlrom.data.readers.lazy import Reordered
from lightning_dlrom.data.readers.source import Samples, some

ROLES = ("inputs", "outputs")

Reader = Callable[[Any, str, Source | None], Source]


@dataclass(frozen=True)
class Pairs:
    """Inputs and outputs, in the order of the inputs.

    Attributes:
        own: The two, without the user's own test.
        both: The same with that test at their end.
        pairings: How they were paired: first the training files, and then the test files if there are any.
        unpaired: The outputs of the same files, in the order in which they were read.
    """

    own: list[Samples]
    both: list[Samples]
    pairings: list[Pairing]
    unpaired: list[Samples]


def read_pairs(
    given: tuple[Any, Any],
    given_test: tuple[Any, Any],
    axes: tuple[int | None, int | None],
    dofs: set[int],
    pair_by: str | None,
    skip_failed: bool,
    reader: Reader = read,
) -> Pairs:
    """The samples of a user's files.

    Args:
        given: The inputs and the outputs, as `read` takes them.
        given_test: The same for the user's own test, or None twice.
        axes: The sample axes that the user gave, if any.
        dofs: Sizes that the mesh or mass matrix allows for an output.
        pair_by: What the user said to pair by, if anything.
        skip_failed: Whether an input may lack its output, which is then NaN.
        reader: Turns each of those into a source.
    """
    sources = _read(reader, given, "the", [None, None])
    sources = [facing(sources[0], sources[1], axes[0]), facing(sources[1], sources[0], axes[1])]
    tests = [] if given_test[0] is None else _read(reader, given_test, "the test", list(sources))
    tests = [matched(_turned_as(test, source), source.columns) for test, source in zip(tests, sources, strict=False)]

    implied = [_implied_axis(*both) for both in zip(sources, tests, strict=False)] or [None, None]
    # Several keys have been joined along the chosen axis already.
    chosen = [
        None if s.variables else a if a is not None else b for s, a, b in zip(sources, axes, implied, strict=True)
    ]
    found = sample_axes(sources[0], sources[1], (chosen[0], chosen[1]), dofs)
    own, pairing = _paired(sources, list(found), pair_by, skip_failed)
    unpaired = [Samples([(sources[1], found[1])])]
    if not tests:
        return Pairs(own, own, [pairing], unpaired)

    test_axes = [matching_axis(test, s.shape, axis) for test, s, axis in zip(tests, own, found, strict=True)]
    held_out, test_pairing = _paired(tests, test_axes, pair_by, skip_failed)
    both = [Samples([*first.parts, *second.parts]) for first, second in zip(own, held_out, strict=True)]
    return Pairs(own, both, [pairing, test_pairing], [*unpaired, Samples([(tests[1], test_axes[1])])])


def _read(reader: Reader, given: tuple[Any, Any], title: str, like: list[Source | None]) -> list[Source]:
    inputs, outputs = (reader(x, f"{title} {role}", other) for x, role, other in zip(given, ROLES, like, strict=True))
    inputs, outputs = settled(inputs, outputs), settled(outputs, inputs)
    return [inputs, with_labels_of(outputs, inputs)]


def _turned_as(test: Source, source: Source) -> Source:
    return test.turned if test.turned is not None and source.axis == 1 else test


def _implied_axis(source: Source, test: Source) -> int | None:
    """The sample axis, if it is the only one along which the test array differs."""
    if source.axis is not None or len(source.shape) != len(test.shape):
        return None
    differing = [axis for axis, (a, b) in enumerate(zip(source.shape, test.shape, strict=True)) if a != b]
    return differing[0] if len(differing) == 1 and differing[0] in (0, len(source.shape) - 1) else None


def _paired(
    sources: list[Source], axes: list[int], pair_by: str | None, skip_failed: bool
) -> tuple[list[Samples], Pairing]:
    """The samples of the inputs, and those of the outputs in the same order."""
    inputs, outputs = (Samples([part]) for part in zip(sources, axes, strict=True))
    pairing = pair(inputs, outputs, pair_by, skip_failed)
    if pairing.order is None and len(inputs) != len(outputs):
        raise counts_differ(*sources)
    if pairing.order is None or np.array_equal(pairing.order, np.arange(len(outputs))):
        return [inputs, outputs], pairing

    source, axis = outputs.parts[0]
    notes = source.notes
    if spare := np.setdiff1d(np.arange(len(outputs)), pairing.order).tolist():
        names = source.cases or source.labels.get(pairing.by) or [f"sample {i}" for i in range(len(outputs))]
        notes += (f"left out {some([names[i] for i in spare])}, for which there is no input",)
    array = Reordered(source.array, axis, pairing.order)
    return [inputs, Samples([(replace(source, array=array, notes=notes, labels={}), axis)])], pairing
