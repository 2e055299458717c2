"""Orthonormal bases of a set's inputs or outputs: the fixed, linear part of a reduced model."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lightning_dlrom.nn.bases import Analysis, Synthesis
from lightning_dlrom.snapshots import USUAL_RANK, Frame, Side
from lightning_dlrom.spaces import Array
from lightning_dlrom.spectra import Spectrum

# The most entries of a basis matrix. A larger one would take gigabytes to compute.
MAX_BASIS_VALUES = 2**24
# A snapshot below this share of the mean norm counts as vanishing, as a quarter of Burgers' do.
VANISHING = 0.01
# An amplitude can matter if norms span this factor. It stays positive if no snapshot is over 60° from the mean.
AMPLITUDE_RANGE = 2
LEAST_COSINE = 0.5


@dataclass(frozen=True)
class Basis:
    """v ≈ offset + unit · Σᵢ yᵢ φᵢ, with modes φᵢ that are orthonormal in a frame's norm.

    Attributes:
        side: The inputs or outputs.
        frame: Their offset, units and norm.
        spectrum: The modes; at least one, which is zero if the data are constant.
    """

    side: Side
    frame: Frame
    spectrum: Spectrum

    @classmethod
    def fit(cls, side: Side, most: int, tolerance: float = 0.0, least: int = 1, centred: bool = True) -> "Basis":
        """The POD of the training split and its symmetric images.

        Args:
            side: The inputs or outputs.
            most: The most modes.
            tolerance: Keep only the modes that bring the relative tail down to this.
            least: The fewest modes, as far as the snapshots span them.
            centred: Whether the offset is the training mean, or zero.

        Returns:
            The basis.
        """
        frame = side.frame if centred else side.frame.uncentred()
        most = max(least, min(most, most_modes(side)))
        # Smooth data are done after one small attempt, so try that before the full rank.
        for rank in sorted({min(most, max(USUAL_RANK, least)), most}) if tolerance else [most]:
            spectrum = side.spectrum(rank, scaled=True, centred=centred)
            needed = max(least, spectrum.rank_for(tolerance)) if tolerance else rank
            if needed < rank:
                break
        return cls.of_modes(side, frame, spectrum.truncated(needed))

    @classmethod
    def of_modes(cls, side: Side, frame: Frame, spectrum: Spectrum) -> "Basis":
        """From given modes. Without an offset, the first is turned to point along the mean."""
        if not spectrum.rank:
            spectrum = replace(spectrum, values=np.zeros(1), modes=np.zeros((side.space.size, 1)))
        if not frame.offset.any() and spectrum.modes[:, 0] @ (frame.gram @ (side.mean / frame.unit)) < 0:
            spectrum = replace(spectrum, modes=np.column_stack([-spectrum.modes[:, 0], spectrum.modes[:, 1:]]))
        return cls(side, frame, spectrum)

    @property
    def rank(self) -> int:
        """The number of modes."""
        return self.spectrum.rank

    def truncated(self, rank: int) -> "Basis":
        """The first modes."""
        return replace(self, spectrum=self.spectrum.truncated(rank))

    def project(self, rows: Array) -> Array:
        """The nearest field to each flat row that the basis can give."""
        offset, unit = self.frame.offset, self.frame.unit
        return offset + unit * self.spectrum.project((rows - offset) / unit)

    def analysis(self, dtype: torch.dtype, scales: Array | float = 1.0) -> Analysis:
        """The layer from flat fields to coefficients, each divided by its scale."""
        return Analysis(self.frame.gram @ (self.spectrum.modes / scales), self.frame.offset, self.frame.unit, dtype)

    def synthesis(self, dtype: torch.dtype) -> Synthesis:
        """The layer from coefficients to flat fields."""
        return Synthesis(self.spectrum.modes, self.frame.offset, self.frame.unit, dtype)


def most_modes(side: Side) -> int:
    """The largest rank whose basis is quick to compute and to keep."""
    return max(USUAL_RANK, MAX_BASIS_VALUES // side.space.size)


def some_vanish(outputs: Side) -> bool:
    """Whether some solutions are about zero. A basis without an offset gets those exactly."""
    return bool(outputs.norms.min() < VANISHING * outputs.norms.mean())


def all_lean_one_way(outputs: Side) -> bool:
    """Whether every training solution has a clearly positive part along their mean."""
    frame, mean = outputs.frame, outputs.mean
    size = outputs.space.norm(mean[None] * frame.weights)[0]
    if outputs.norms.min() <= 0 or size == 0:
        return False
    direction = frame.gram @ (mean / frame.unit) / size
    return all(
        ((block / frame.unit) @ direction > LEAST_COSINE * outputs.space.norm(block * frame.weights)).all()
        for block in outputs.blocks("train")
    )


def has_amplitude(outputs: Side) -> bool:
    """Whether the solutions differ in size and little in direction, so that a log-amplitude is worth a try."""
    return bool(outputs.norms.max() >= AMPLITUDE_RANGE * outputs.norms.min()) and all_lean_one_way(outputs)


def is_best_centred(outputs: Side, amplitude: bool) -> bool:
    """Whether a basis of the solutions should have their mean as its offset. An amplitude needs one without."""
    return not amplitude and not some_vanish(outputs)
