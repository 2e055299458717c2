"""The few numbers that a dense network or a kernel sees of an input."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.nn.bases import Analysis, reading
from lightning_dlrom.nn.dense import Leading, SkipMLP, half_whitening
from lightning_dlrom.reduction import Basis
from lightning_dlrom.snapshots import Side, Split

# With this many training samples for each feature, no network overfitted on the shipped recipes.
AMPLE_SAMPLES = 100
# The ridge penalties that are tried, as shares of the largest squared singular value: two for each decade, from
# round-off up to one that leaves next to nothing of the fit.
PENALTIES = torch.logspace(-14, 1, 31, dtype=torch.float64)


@dataclass(frozen=True)
class TrainVal:
    """Values on the training and the validation split, with one float64 row for each snapshot."""

    train: Tensor
    val: Tensor

    @classmethod
    def of(cls, layer: nn.Module, side: Side) -> "TrainVal":
        """A layer's values on the inputs or the outputs."""
        return cls(applied(layer, side, "train"), applied(layer, side, "val"))

    @property
    def size(self) -> int:
        """The length of a row."""
        return self.train.shape[1]

    def through(self, layer: nn.Module) -> "TrainVal":
        """A further layer's values on these."""
        return TrainVal(layer(self.train), layer(self.val))


def input_transform(
    inputs: Side, most: int, tolerance: float, dtype: torch.dtype, whiten: bool | None, choices: Choices
) -> nn.Module:
    """The layer from flat inputs to features of size about 1: standardised parameters, or a field's coefficients.

    Args:
        inputs: The inputs, with the logarithm taken where it should be.
        most: The most modes of a field.
        tolerance: The relative tail at which its modes stop.
        dtype: Of the features.
        whiten: Whether to divide mode i by λᵢ^¼, so that small modes are learnt sooner. By default only where
            samples are ample: leaving small modes small keeps a model from fitting noise with them.
        choices: Gets what is decided here.

    Returns:
        The layer.
    """
    if inputs.space.element == "parameters":
        layer = Analysis(np.eye(inputs.space.size), inputs.frame.offset, inputs.frame.unit, dtype)
        return reading(layer, inputs.logged, inputs.space.size)
    basis = Basis.fit(inputs, most, tolerance)
    if tolerance:
        why = f"the input's tail is then below {tolerance:g}" if basis.rank < most else "the most for so many samples"
        choices["input_rank"] = Choice(basis.rank, why, "--model.architecture.input_rank")
    if whiten is None:
        whiten = has_ample_samples(inputs, basis.rank)
        why = f"there are {inputs.n_augmented / basis.rank:.3g} samples for each mode, and it needs {AMPLE_SAMPLES}"
        choices["input_whitening"] = Choice(whiten, why, "--model.architecture.whiten")
    scales = half_whitening(torch.from_numpy(np.sqrt(basis.spectrum.values))).numpy()
    return reading(basis.analysis(dtype, scales if whiten else scales[0]), inputs.logged, inputs.space.size)


def has_ample_samples(inputs: Side, features: int) -> bool:
    """Whether there are so many training samples for each feature that a network will not overfit."""
    return inputs.n_augmented >= AMPLE_SAMPLES * features


def applied(layer: nn.Module, side: Side, split: Split, augmented: bool = False) -> Tensor:
    """A layer's values on a split, in float64; if `augmented`, on the training split's symmetric images too."""
    count = side.n_augmented if augmented else len(side.splits[split])
    return stacked(([layer(torch.from_numpy(block))] for block in side.blocks(split, augmented)), count)[0].double()


def stacked(blocks: Iterable[list[Tensor]], count: int) -> list[Tensor]:
    """Each tensor of the blocks, end to end, for `count` rows in all.

    Small pieces that were kept until the end would pin the large temporaries between them in the heap: gigabytes.
    """
    wholes: list[Tensor] = []
    start = 0
    for block in blocks:
        wholes = wholes or [part.new_empty(count, *part.shape[1:]) for part in block]
        for whole, part in zip(wholes, block, strict=True):
            whole[start : start + len(part)] = part
        start += len(block[0])
    return wholes


def from_least_squares(features: TrainVal, targets: TrainVal, inputs: int, outputs: int, widths: list[int]) -> SkipMLP:
    """A network from the leading features to the leading targets that starts as their ridge regression.

    Args:
        features: What the network sees of the snapshots.
        targets: What it should give.
        inputs: How many leading features it takes.
        outputs: How many leading targets it gives.
        widths: Of its hidden layers.

    Returns:
        x ↦ Ax + b + MLP(x), whose MLP starts at zero.
    """
    network = SkipMLP(inputs, outputs, widths)
    network.start_as(*ridge(features.through(Leading(inputs)), targets.through(Leading(outputs))))
    return network


def ridge(features: TrainVal, targets: TrainVal) -> tuple[Tensor, Tensor]:
    """A and b that minimise Σ|Ax + b − y|² + penalty·|A|², with the penalty that is best on validation."""
    centre, level = features.train.mean(dim=0), targets.train.mean(dim=0)
    left, values, right = torch.linalg.svd(features.train - centre, full_matrices=False)
    projected = left.T @ (targets.train - level)
    penalties = values[0] ** 2 * PENALTIES + 1e-300  # Constant features must not give 0 / 0.
    matrices = [right.T @ ((values / (values**2 + penalty))[:, None] * projected) for penalty in penalties]
    best = min(matrices, key=lambda matrix: float(((features.val - centre) @ matrix + level - targets.val).norm()))
    return best.T, level - centre @ best
