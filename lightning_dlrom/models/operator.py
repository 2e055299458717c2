"""The reduced map for fields that act the same way all over a domain: a neural operator on patches."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.coding import Coding
from lightning_dlrom.models.domain import Domain, domain_for_trials, domain_of
from lightning_dlrom.models.family import Family, ReducedMap, Task
from lightning_dlrom.models.patches import GridPatches, MeshPatches, Patches
from lightning_dlrom.models.plan import QUERY_SHARE, Plan, planned_seconds
from lightning_dlrom.models.positions import box_features, mean_and_spread, varies_with_position
from lightning_dlrom.models.waves import Waves, grid_waves, mesh_waves
from lightning_dlrom.nn.bases import Channels, reading
from lightning_dlrom.nn.dense import Leading
from lightning_dlrom.nn.local import Beside
from lightning_dlrom.nn.operators import Filter, InPieces, PatchOperator
from lightning_dlrom.nn.patches import Gather, Standardise
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array

# These were set on the development half of the benchmark suite.
PATCHES = {1: 64, 2: 256, 3: 512}  # by dimension
# Patches times blocks in a batch. A deep network, which starts slowly, then gets as many steps as a shallow one.
BATCH_WORK, SMALLEST_BATCH = 6144, 2
LEARNING_RATE, BETAS = 1.5e-2, (0.9, 0.95)
SHARED_FEATURES = 32  # the most modes of an input that does not lie in the domain
POSITION_CHANNELS = 4  # the most channels whose mean and spread tell patches apart
# Patches that a query takes at once.
PATCHES_IN_QUERY = 4096
# The seconds that a block takes in a training step on one core: at least, and for each patch and squared width.
BLOCK_SECONDS, PATCH_SECONDS = 9e-4, 1.3e-9
# A patch was timed to cost so much more on a mesh, where a filter is one large product, and in 3D.
MESH_FACTOR, SOLID_FACTOR = 1.4, 2.0


@dataclass
class Operator(Family):
    """A network that is shared between patches of a grid or of any mesh, in 1D to 3D.

    Each block filters its features in eigenfunctions of the Laplacian, and multiplies them, as a term of a Neumann
    series or a step in time does. Periodic axes are found from the snapshots. Times are channels.

    Args:
        width: Features of a patch. It is rounded to a multiple of (dimension + 1)².
        depth: Blocks.
        patches: About how many; by default 64, 256 or 512, by dimension.
        freedom: How freely a filter may differ from one wave to the next; 0 keeps it smooth.
    """

    width: int = 36
    depth: int = 4
    patches: int | None = None
    freedom: float = 0.3

    name = "operator"

    def __post_init__(self) -> None:
        if min(self.width, self.depth) < 1 or self.freedom < 0 or (self.patches is not None and self.patches < 4):
            raise InputError(
                f"Width and depth must be at least 1, patches at least 4, and freedom not negative: {self}."
            )

    @classmethod
    def candidates(cls, snapshots: Snapshots) -> list[Self]:
        if (domain := domain_for_trials(snapshots)) is None:
            return []
        if not domain.inputs:
            return [cls()]
        # The shallow one suited large sets of elliptic problems, and the deep one small sets and evolution in time.
        return [cls(depth=3, freedom=1.0), cls(depth=6)]

    def build(self, task: Task) -> ReducedMap:
        layout = Layout.of(task, self.patches)
        operator = self.network(layout, layout.shared, layout.given, layout.coding.size // layout.count)
        network = nn.Sequential(layout.in_pieces(operator), layout.coding.orthonormalising())
        return ReducedMap(layout.transform, network, self.plan(task, layout), coding=layout.coding)

    def network(self, layout: "Layout", shared: int, given: int, wanted: int) -> PatchOperator:
        """The blocks, from so many numbers for all patches and for each, to so many for each."""
        domain, outputs = layout.domain, layout.coding.outputs
        width, waves = self._width(domain), _waves(domain, layout.patches, layout.coding)
        filters = [Filter(**vars(waves[block % 2]), width=width, freedom=self.freedom) for block in range(self.depth)]
        placed = varies_with_position(outputs, domain) or not all(domain.periods)
        return PatchOperator(shared, (given, wanted), _positions(outputs, domain, layout.patches), filters, placed)

    def _width(self, domain: Domain) -> int:
        groups = (len(domain.periods) + 1) ** 2
        return groups * max(1, round(self.width / groups))

    def plan(self, task: Task, layout: "Layout") -> Plan:
        """How to train those blocks."""
        batch = max(SMALLEST_BATCH, round(BATCH_WORK / (self.depth * layout.count)))
        domain = layout.domain
        factor = SOLID_FACTOR if len(domain.periods) == 3 else 1.0 if domain.grid else MESH_FACTOR
        of_patch = factor * PATCH_SECONDS * self._width(domain) ** 2
        step_seconds = self.depth * (BLOCK_SECONDS + of_patch * batch * layout.count)
        return Plan(
            steps=round(planned_seconds(task.snapshots) / step_seconds),
            batch_size=batch,
            lr=LEARNING_RATE,
            betas=BETAS,
            single_thread=True,
            kernel_worthwhile=0.95,
            step_seconds=step_seconds,
            query_seconds=QUERY_SHARE * step_seconds / batch,
            reason=f"for blocks on {layout.count} patches",
        )


@dataclass(frozen=True)
class Layout:
    """Inputs and solutions as numbers on patches.

    Attributes:
        domain: Of the set.
        patches: Of the domain.
        coding: The solutions in the patches' shape functions.
        transform: From flat inputs to what all patches see, followed by what each sees.
        shared: How many numbers all see.
        given: How many each sees.
    """

    domain: Domain
    patches: Patches
    coding: Coding
    transform: nn.Module
    shared: int
    given: int

    @classmethod
    def of(cls, task: Task, count: int | None) -> "Layout":
        """On about so many patches, or on the usual number."""
        domain, outputs = domain_of(task.snapshots), task.snapshots.outputs
        if domain is None:
            raise InputError(
                "An operator needs solutions on a grid or a mesh, in every field. Give --data.mesh, or another family."
            )
        patches = (GridPatches if domain.grid else MeshPatches)(domain, count or PATCHES[len(domain.periods)])
        coding = Coding(outputs, [(each.dofs, patches.shapes(each.points)) for each in domain.outputs], task.dtype)
        return cls(domain, patches, coding, *_reader(task, domain, patches))

    @property
    def count(self) -> int:
        """The number of patches."""
        return len(self.patches.centres)

    def in_pieces(self, network: nn.Module) -> nn.Module:
        """A network on these patches that takes large batches a part at a time."""
        return InPieces(network, max(1, PATCHES_IN_QUERY // self.count))


def _reader(task: Task, domain: Domain, patches: Patches) -> tuple[nn.Module, int, int]:
    """The layer from flat inputs to what all patches see and then what each sees; and how many numbers these are."""
    inputs, shared, given = task.inputs, [], 0
    offset, unit = inputs.frame.offset.copy(), inputs.frame.unit.copy()
    sums = []
    for each in domain.inputs:
        # One offset and unit for a whole channel: a shared network must see the same value alike everywhere.
        level = inputs.mean[each.dofs].mean(axis=1, keepdims=True)
        offset[each.dofs] = level
        unit[each.dofs] = np.hypot(unit[each.dofs], (inputs.mean[each.dofs] - level).std())
        stencils = patches.reading(each.points)
        sums.append(Gather(each.dofs[:, stencils.members], stencils.numbers, task.dtype))
        given += len(each.dofs) * stencils.numbers.shape[2]
    layers: list[nn.Module] = []
    if len(scalars := domain.scalars):
        layers.append(Channels(scalars[:, None], offset[scalars], unit[scalars], task.dtype))
        shared.append(len(scalars))
    if sums:
        layers.append(nn.Sequential(Standardise(offset, unit, task.dtype), Beside(*sums)))
    layers = [reading(Beside(*layers), inputs.logged, inputs.space.size)] if layers else []
    if domain.has_others:
        to_features, features = task.features()
        shared.append(min(features.size, SHARED_FEATURES))
        layers.insert(0, nn.Sequential(to_features, Leading(shared[-1])))
    return Beside(*layers), sum(shared), given


def _waves(domain: Domain, patches: Patches, coding: Coding) -> list[Waves]:
    """Waves that vanish where solutions are held, and waves that are free there. Blocks take them in turn."""
    if isinstance(patches, GridPatches):
        return [grid_waves(patches, domain.periods, held) for held in (True, False)]
    held = np.vstack([each.points[coding.held[each.dofs[-1]]] for each in domain.outputs])
    free = np.full(len(patches.centres), np.inf)
    walls = KDTree(held).query(patches.centres)[0] if len(held) else free
    # The volume of each patch: that of its points, or where they have no true volume, by its spacing.
    finest = max(domain.outputs, key=lambda each: len(each.points))
    owners = KDTree(patches.centres).query(finest.points)[1]
    masses = np.bincount(owners, coding.outputs.space.gram.diagonal()[finest.dofs[0]], len(patches.centres))
    masses = np.maximum(masses, 1e-6 * masses.max()) / masses.sum()
    return [mesh_waves(patches, masses, distances) for distances in (walls, free)]


def _positions(outputs: Side, domain: Domain, patches: Patches) -> Array:
    """What tells the patches apart, as rows: their place in the box, and the solutions' mean and spread there."""
    rows = [box_features(patches.centres, domain)]
    if varies_with_position(outputs, domain):
        for each in domain.outputs:
            stencils, chosen = patches.reading(each.points), each.dofs[-POSITION_CHANNELS:]
            for values in mean_and_spread(outputs, chosen):
                rows += list(np.einsum("cpm,pmq->cqp", values[:, stencils.members], stencils.numbers))
    return np.vstack(rows)
