"""Bases for inputs and outputs, as layers, with ranks chosen from the tails."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.nn.bases import Analysis, Synthesis, reading
from lightning_dlrom.nn.dense import half_whitening
from lightning_dlrom.snapshots import Frame, Side, Split
from lightning_dlrom.spaces import Array
from lightning_dlrom.spectra import Spectrum

# A basis larger than this would take gigabytes to compute.
MAX_BASIS_VALUES = 2**24


@dataclass(frozen=True)
class Basis:
    """Orthonormal modes of one side of a set, in a frame.

    Attributes:
        side: The inputs or outputs.
        frame: Their offset and units.
        spectrum: The modes; at least one, which is zero if the data are constant.
        gain: Whether the first coefficient is a positive amplitude, and the frame has no offset.
    """

    side: Side
    frame: Frame
    spectrum: Spectrum
    gain: bool = False

    @classmethod
    def fit(
        cls, side: Side, most: int, tolerance: float, least: int = 1, gain: bool = False, centred: bool = False
    ) -> "Basis":
        """From the training split and its symmetric images: the modes to a tolerance, `least` to `most` of them."""
        # Unless it is asked for, centring must not lose what a linear basis gets exactly: samples that vanish.
        centred = centred or (not gain and side.norms.min() >= 0.01 * side.norms.mean())
        frame = side.frame if centred else replace(side.frame, offset=np.zeros(side.space.size))
        most = max(least, min(most, max(64, MAX_BASIS_VALUES // side.space.size)))
        # Smooth data are done after one small attempt, so try that before the full rank.
        for rank in sorted({min(most, max(64, least)), most}) if tolerance else [most]:
            spectrum = side.spectrum(rank, scaled=True) if centred else side.pod(frame, rank)
            needed = max(least, spectrum.rank_for(tolerance)) if tolerance else rank
            if needed < rank:
                break
        spectrum = spectrum.truncated(needed)
        if gain:
            spectrum.modes[:, 0] *= np.sign(spectrum.modes[:, 0] @ (frame.gram @ (side.mean / frame.unit)))
        if not spectrum.rank:
            spectrum = replace(spectrum, values=np.zeros(1), modes=np.zeros((side.space.size, 1)))
        return cls(side, frame, spectrum, gain)

    def truncated(self, rank: int) -> "Basis":
        """The first modes."""
        return replace(self, spectrum=self.spectrum.truncated(rank))

    def analysis(self, dtype: torch.dtype, scales: Array | float = 1.0) -> Analysis:
        """Flat fields to coefficients, each divided by its scale."""
        return Analysis(self.frame.gram @ (self.spectrum.modes / scales), self.frame.offset, self.frame.unit, dtype)

    def synthesis(self, dtype: torch.dtype) -> Synthesis:
        """Coefficients to flat fields."""
        return Synthesis(self.spectrum.modes, self.frame.offset, self.frame.unit, dtype)


def input_reader(inputs: Side, most: int, tolerance: float, dtype: torch.dtype) -> nn.Module:
    """Inputs to features of size about 1: standardised parameters, or a field's coefficients.

    Where snapshots are plenty, those are scaled by λ^(−1/4), so that small modes are learnt sooner. Where they
    are scarce, leaving small modes small keeps a model from fitting noise with them.
    """
    inputs = inputs.unskewed
    if inputs.space.element == "parameters":
        layer = Analysis(np.eye(inputs.space.size), inputs.frame.offset, inputs.frame.unit, dtype)
    else:
        basis = Basis.fit(inputs, most, tolerance, centred=True)
        scales = half_whitening(torch.from_numpy(np.sqrt(basis.spectrum.values))).numpy()
        layer = basis.analysis(dtype, scales if is_plenty(inputs, len(scales)) else scales[0])
    return reading(layer, inputs.logged, inputs.space.size)


def is_plenty(inputs: Side, features: int) -> bool:
    """Whether there are so many training samples for each feature that a network will not overfit."""
    return inputs.n_augmented >= 100 * features


def applied(layer: nn.Module, side: Side, split: Split, augmented: bool = False) -> Tensor:
    """A layer's values on a split, in float64."""
    count = len(side.splits[split]) * (1 + augmented * len(side.symmetries))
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


def has_amplitude(outputs: Side) -> bool:
    """Whether all solutions lean the same way, and differ much in size."""
    norms, size = outputs.norms, outputs.space.norm(outputs.mean[None])[0]
    if norms.min() <= 0 or size == 0 or norms.max() < 4 * norms.min():
        return False
    # With several fields the frame weighs them anew, so the test is made in its norm.
    gram, unit = outputs.frame.gram, outputs.frame.unit
    direction = gram @ (outputs.mean / unit)
    direction /= np.sqrt(direction @ (outputs.mean / unit))
    weights = outputs.frame.weights
    return all(
        ((block / unit) @ direction > 0.5 * outputs.space.norm(block * weights)).all()
        for block in outputs.blocks("train")
    )


def ridge(features: Tensor, targets: Tensor, held_features: Tensor, held_targets: Tensor) -> tuple[Tensor, Tensor]:
    """The affine least-squares map (matrix, bias), with the penalty that is best on held-out pairs."""
    centre, level = features.mean(dim=0), targets.mean(dim=0)
    left, values, right = torch.linalg.svd(features - centre, full_matrices=False)
    projected = left.T @ (targets - level)
    penalties = values[0] ** 2 * torch.logspace(-14, 1, 31, dtype=values.dtype) + 1e-300
    matrices = [right.T @ ((values / (values**2 + penalty))[:, None] * projected) for penalty in penalties]
    best = min(matrices, key=lambda matrix: float(((held_features - centre) @ matrix + level - held_targets).norm()))
    return best.T, level - centre @ best
