"""Reads a file of inputs for a surrogate as its training inputs were read: by the same names, with the same mask."""

from dataclasses import replace

import numpy as np
import torch

from lightning_dlrom.data.columns import doubtful_header, matched, without_header
from lightning_dlrom.data.description import announce_read
from lightning_dlrom.data.layout import matching_axis
from lightning_dlrom.data.masks import Mask
from lightning_dlrom.data.readers import read
from lightning_dlrom.data.readers.shapes import read_points, with_coordinates
from lightning_dlrom.data.readers.source import Samples, Source, solid
from lightning_dlrom.data.sampling import some_of
from lightning_dlrom.data.shapes import SHAPES_ARE_INPUTS
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.mesh import finest_mesh
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.names import are_names, training_names


def read_queries(rom: Surrogate, given: str, axis: int | None = None) -> tuple[Samples, bool]:
    """The inputs in a file.

    Args:
        rom: The surrogate that is to take them.
        given: FILE[:KEY].
        axis: Its sample axis, if the user states it.

    Returns:
        The samples, and whether the file holds a single one, without a sample axis.
    """
    space, origin = rom.input_space, rom.info.get("origin", {})
    if origin.get(SHAPES_ARE_INPUTS) and (mesh := finest_mesh(space)) is not None:
        source = with_coordinates(read_points(given, mesh, "inputs"), space.shape[-1])
    else:
        source = read(given, "inputs", like=Source(np.empty(1), "the surrogate", space=space))
    if source.turned is not None:  # Several keys, which can be joined along either end.
        in_columns = source.shape[1] != space.size if axis is None else axis != 0
        source, axis = (source.turned if in_columns else source), None
    if source.doubtful_header:
        if origin.get("input_columns") and not are_names(origin["input_columns"]):
            source = without_header(source)  # As in the training table.
        elif source.shape[1] > 1:  # A list of values may well start at 0.
            raise doubtful_header(source.name)
    source = matched(source, training_names(rom.info))
    if axis is not None and not -len(source.shape) <= axis < len(source.shape):
        raise InputError(f"{source.name} has {len(source.shape)} axes, so its sample axis cannot be {axis}.")

    is_one = source.shape == space.shape or (solid(source.shape) == solid(space.shape) and source.shape[0] != 1)
    # Rows that have names are samples, since `matched` has not found them to be parameters.
    if single := is_one and axis is None and not source.labels:
        source = replace(source, array=np.asarray(source.array[...])[None], axis=0)
    samples = _filled(rom, source, matching_axis(source, space.shape, 0) if axis is None else axis)
    if axis is None and source.axis is None and len(source.shape) > 1:
        by_rows, by_columns = solid(source.shape[1:]), solid(source.shape[:-1])
        if by_rows == by_columns != ():
            samples = _of_square(rom, samples, _filled(rom, source, -1), bool(origin.get("inputs_in_columns")))
    samples.check_finite("Mend or remove those.")
    announce_read(samples)
    return samples, single


def _filled(rom: Surrogate, source: Source, axis: int) -> Samples:
    """The samples along an axis, whatever they hold where the training inputs were masked."""
    samples, space = Samples([(source, axis)]), rom.input_space
    if solid(samples.shape) != solid(space.shape):
        raise InputError(
            f"{source.name} has shape {source.shape}, but the surrogate takes samples of shape {space.shape}. "
            "Give inputs on the training mesh."
        )
    if space.masked is None or space.stand_ins is None:
        return samples
    return Mask("input", space.masked, space.stand_ins, []).filled(samples)


def _of_square(rom: Surrogate, in_rows: Samples, in_columns: Samples, trained_in_columns: bool) -> Samples:
    """The reading of an array that fits both ways. Rows are usual, unless training or the values speak against that."""
    rows_flagged, columns_flagged = (_flagged_share(rom, samples) for samples in (in_rows, in_columns))
    # A reading is ruled out if most of its samples are unlike the training inputs, and none of the other's.
    if rows_flagged > 0.5 and columns_flagged == 0:
        if trained_in_columns:
            return in_columns
    elif not trained_in_columns or (columns_flagged > 0.5 and rows_flagged == 0):
        return in_rows
    why = "the training inputs were in columns" if trained_in_columns else "only its columns are like training inputs"
    raise InputError(
        f"{in_rows.name} is square, so its samples may be its rows or its columns, and {why}. Settle it with "
        "--inputs_axis (0 for samples in rows, -1 for samples in columns)."
    )


def _flagged_share(rom: Surrogate, samples: Samples) -> float:
    rows = samples[some_of(np.arange(len(samples)), rom.input_space.size)]
    return float(rom.guard(torch.from_numpy(rows)).double().mean())
