"""The shape of each of a user's samples: where it comes from, its order, and its space."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lightning_dlrom.choices import Choice
from lightning_dlrom.data.pairs import Pairs
from lightning_dlrom.data.readers import Source, read
from lightning_dlrom.data.readers.lazy import Reordered
from lightning_dlrom.data.readers.shapes import read_points, with_coordinates
from lightning_dlrom.data.readers.source import Samples
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import POINTS, Array, Indices, Space
from lightning_dlrom.spaces.mesh import Mesh, finest_mesh
from lightning_dlrom.spaces.on_mesh import scalar_space
from lightning_dlrom.spaces.tangles import are_tangled

# The key in a set's `origin` that says that its inputs are the points themselves.
SHAPES_ARE_INPUTS = "shapes_are_inputs"


@dataclass(frozen=True)
class Shapes:
    """The moved points of a set.

    Attributes:
        mesh: The cells that all samples share.
        sources: The points by sample, point and coordinate: of the training files, and then of any test files.
    """

    mesh: Mesh
    sources: list[Source]

    @classmethod
    def of(cls, outputs: list[Source], given: tuple[Any, Any], mesh: Mesh | None) -> Self | None:
        """The shapes that a user gave, or else those of the outputs' own files; None if the shape does not vary.

        Args:
            outputs: The training outputs, and then any test outputs.
            given: The points that the user gave for each of the two, or None.
            mesh: The mesh that the user gave, if any.
        """
        own = finest_mesh(outputs[0].space)
        if (given[1] is not None) != (given[0] is not None and len(outputs) > 1):
            raise InputError("Give --data.test_points if you give --data.points and test files, and only then.")
        if given[0] is not None:
            if (mesh := own or mesh) is None:
                raise InputError("The points need their cells. Give --data.cells, or one sample's mesh as --data.mesh.")
            sources = [read_points(points, mesh, "the points") for points in given[: len(outputs)]]
        elif own is not None and outputs[0].points is not None:
            mesh, sources = own, [_own_points(source, own) for source in outputs]
        else:
            return None
        return cls(mesh, sources)._without_padding()

    def _without_padding(self) -> Self:
        """Without a last coordinate that is the same at all points of all samples, as files pad a flat mesh."""
        count, first = self.mesh.vertices.shape[1], self.sources[0]
        if count > first.shape[2]:
            raise InputError(f"The mesh has {count} coordinates, but {first.name} has {first.shape[2]}. Give them all.")
        for points in self.each():
            has_moved = np.abs(points - self.mesh.points[:, : points.shape[1]]) > 0
            count = max(count, np.flatnonzero(has_moved.any(axis=0)).max(initial=0) + 1)
        return replace(self, sources=[with_coordinates(source, int(count)) for source in self.sources])

    @property
    def samples(self) -> Samples:
        """All shapes, as flat rows."""
        return Samples([(source, 0) for source in self.sources])

    def each(self) -> Iterator[Array]:
        """The points of one sample after another."""
        samples = self.samples
        return (row.reshape(samples.shape) for block in samples.blocks() for row in samples[block])

    def paired_as(self, pairs: Pairs) -> Self:
        """The shapes in the order into which their outputs have been put."""
        sources = []
        for source, outputs, pairing in zip(self.sources, pairs.unpaired, pairs.pairings, strict=True):
            if source.shape[0] != len(outputs):
                raise InputError(
                    f"{source.name} has the points of {source.shape[0]} samples, but {outputs.name} has "
                    f"{len(outputs)} samples. Give one shape for each output, in the same order."
                )
            array = source.array if pairing.order is None else Reordered(source.array, 0, pairing.order)
            sources.append(replace(source, array=array))
        return replace(self, sources=sources)

    def space(self, outputs: Space) -> Space:
        """The space of the points, on the same reference mesh as that of the outputs."""
        reference = finest_mesh(outputs)
        mesh = reference if reference is not None and len(reference.points) == len(self.mesh.points) else self.mesh
        space = scalar_space(mesh, in_cells=False).with_components(self.sources[0].shape[2])
        return replace(space, fields={POINTS: space.field()})

    @property
    def choice(self) -> Choice:
        """What the run says of them."""
        source = self.sources[0]
        reason = f"in {len(self.mesh.domain)} cells; from {source.name}; errors are measured on each sample's own shape"
        return Choice(f"{source.shape[1]} moving points of {source.shape[2]} coordinates", reason, "--data.points")


def _own_points(outputs: Source, mesh: Mesh) -> Source:
    if outputs.points_move and outputs.points is None:
        raise InputError(f"The points of {outputs.name} move in time, unlike those of the training files. Fix them.")
    unmoved = np.broadcast_to(mesh.points, (outputs.shape[0], *mesh.points.shape))
    return Source(unmoved if outputs.points is None else outputs.points, outputs.name, 0)


def tangled_among(shapes: Shapes | None) -> Indices:
    """The numbers of the samples whose mesh is tangled."""
    return np.empty(0, int) if shapes is None else np.flatnonzero(are_tangled(shapes.mesh, shapes.each))


def shapes_as_inputs(
    outputs: Any, test_outputs: Any, points: tuple[Any, Any], mesh: Mesh | None
) -> tuple[tuple[Source, Source], tuple[Any, Any], Shapes]:
    """For a user who gave no inputs: the pair of training sources, that of the test or None twice, and the shapes."""
    sources = [read(outputs, "the outputs")]
    if test_outputs is not None:
        sources.append(read(test_outputs, "the test outputs", sources[0]))
    if (shapes := Shapes.of(sources, points, mesh)) is None:
        raise InputError(
            "Give both --data.inputs and --data.outputs. The inputs may be left out only if the shape varies: in the "
            "outputs' mesh files, or by --data.points."
        )
    pairs = list(zip(shapes.sources, sources, strict=True))
    return pairs[0], pairs[1] if len(pairs) > 1 else (None, None), shapes
