"""A basis of the solutions that is wide enough for a map's answers, also where those leave the snapshots' span."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.assessment.scores import sizes
from lightning_dlrom.reduction import Basis, most_modes
from lightning_dlrom.snapshots import USUAL_RANK, Side, Snapshots
from lightning_dlrom.spaces import Array

# The ranks that are tried in turn. The last takes seconds.
RANKS = (2 * USUAL_RANK, 384, 1024)
# POD needs about so many samples for each mode, for its modes to hold new solutions too.
SAMPLES_PER_MODE = 1.5
# The most waves along an axis in the pattern by which two inputs are mixed.
MIXING_WAVES = 2


@dataclass(frozen=True)
class Span:
    """A basis, and the solutions besides the training split's that it was computed from."""

    basis: Basis
    extra: Array

    def including(self, rows: Array, rank: int) -> Basis:
        """A basis that further solutions have shaped too."""
        side, frame = self.basis.side, self.basis.frame
        return Basis.of_modes(side, frame, side.pod(frame, rank, np.vstack([self.extra, rows])))


def wide_enough(snapshots: Snapshots, centred: bool, lost: float, network: nn.Module | None, most: int) -> Span:
    """The POD of the first rank that loses little of the answers, or else of the largest.

    Args:
        snapshots: The set.
        centred: Whether the basis has the training mean as its offset.
        lost: What it may lose, in the norm of `scores.sizes`.
        network: Maps flat inputs to the answers. Without one, the answers are sums of training solutions.
        most: The most further answers that it is asked for.
    """
    outputs = snapshots.outputs
    extra: Array = np.empty((0, outputs.space.size))
    mu, u = next(iter(snapshots.blocks("val")))
    # The true solutions may be noisier than the answers, or the other way round. Holding either is enough.
    held = [] if network is None else [u, on_arrays(network)(mu)]
    for rank in sorted({min(rank, most_modes(outputs), outputs.space.size) for rank in RANKS}):
        missing = min(int(SAMPLES_PER_MODE * rank) - outputs.n_augmented, most) - len(extra)
        if network is not None and missing > 0:
            extra = np.vstack([extra, _further_answers(network, snapshots, missing, seed=rank)])
        if len(extra):
            frame = outputs.frame if centred else outputs.frame.uncentred()
            basis = Basis.of_modes(outputs, frame, outputs.pod(frame, rank, extra))
        else:
            basis = Basis.fit(outputs, rank, centred=centred)
        losses = (sizes(outputs, rows - basis.project(rows)).mean() for rows in held)
        loss = min(losses, default=basis.spectrum.tails[-1])
        if loss <= lost or basis.rank < rank:
            break
    return Span(basis, extra)


def _further_answers(network: nn.Module, snapshots: Snapshots, count: int, seed: int) -> Array:
    """A network's answers to made-up inputs. They only shape the basis, so they need not be accurate."""
    rng, outputs, size = np.random.default_rng(seed), snapshots.outputs, snapshots.block_size
    blocks = (_mixtures(snapshots.inputs, min(size, count - start), rng) for start in range(0, count, size))
    answers = np.vstack([on_arrays(network)(block) for block in blocks])
    with np.errstate(all="ignore"):
        return answers[outputs.space.norm(answers) <= 2 * outputs.norms.max()]


def _mixtures(side: Side, count: int, rng: np.random.Generator) -> Array:
    """Inputs that are one training input here and another there: μ̄ + cos θ(x) (μ₁ − μ̄) + sin θ(x) (μ₂ − μ̄).

    The angle θ is a random wave between 0 and π/2. So a Gaussian field keeps its law at each point, and yet leaves the
    training inputs' span. What has no position is taken whole from either input.
    """
    inputs, train = side.unskewed, side.splits["train"]
    chosen, order = np.unique(rng.choice(train, 2 * count), return_inverse=True)
    rows = inputs.warp(side.take(chosen))
    first, second = np.split(rows[order] - inputs.mean, 2)
    angles = np.empty(first.shape)
    for field in side.space.fields.values():
        points = field.nodes / np.maximum(np.ptp(field.nodes, axis=0), 1e-300)
        waves = rng.integers(-MIXING_WAVES, MIXING_WAVES + 1, (count, points.shape[1]))
        wave = np.sin(2 * np.pi * (waves @ points.T + rng.uniform(size=(count, 1))))
        angles[:, field.dofs] = np.pi / 4 * (1 + (wave if points.shape[1] else np.sign(wave)))[:, None, None]
    mixed = inputs.mean + np.cos(angles) * first + np.sin(angles) * second
    for field in side.space.fields.values():
        mixed[:, field.dofs] = mixed[:, field.dofs].clip(rows[:, field.dofs].min(), rows[:, field.dofs].max())
    return inputs.warp(mixed, inverse=True)
