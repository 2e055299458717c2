"""Gaussian random fields on any mesh."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.fields.kernels import Isotropic, SquaredExponential
from lightning_dlrom.fields.laws import Law, Profile, evaluate
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spectra import Spectrum, eigenpairs

if TYPE_CHECKING:
    from lightning_dlrom.nn.samplers import Sampler

log = logging.getLogger(__name__)

Covariance = Callable[[Array, Array], Array]

LOST_VARIANCE = 1e-12  # the most that a truncation may lose at any point, as a share of the largest
DENSE_DOFS = 4096
MAX_RANK = 1024


class GaussianField(Law):
    """μ = mean + Σᵢ √λᵢ ξᵢ φᵢ, with the Karhunen-Loève (KL) eigenpairs of the kernel in the mass norm.

    The series stops only where the rest is round-off, so a rough kernel keeps its variance. Above
    4096 dofs a rough kernel has too many modes to hold, and each point is drawn given its
    neighbours instead (Vecchia's method).

    On a periodic mesh the library's kernels repeat with it. A function of your own is taken as it is.

    Args:
        kernel: Cov(x, y): a `Kernel`, or a function of two arrays of points that broadcast.
        mean: A constant, or a function of an array of points.
    """

    def __init__(self, kernel: Covariance | None = None, mean: Profile = 0.0) -> None:
        self.kernel = kernel or SquaredExponential()
        self.mean = mean

    def spectrum(self, space: Space) -> Spectrum | None:
        """All KL eigenpairs above round-off, or None if there are too many to hold."""
        points, gram, covariance = space.coordinates, space.gram, self._covariance(space)
        entries = gram.tocoo()
        total = float(entries.data @ covariance(points[entries.row], points[entries.col]))
        dense = space.size <= DENSE_DOFS
        factor = _factor(covariance, points, 256 if dense else min(MAX_RANK, 2**26 // space.size))
        if factor is not None:
            return eigenpairs(lambda x: factor.T @ (factor @ x), gram, total, factor.T.copy())
        if not dense:
            return None
        matrix = covariance(points[:, None], points[None])
        spectrum = eigenpairs(lambda x: matrix @ x, gram, total)
        if abs(spectrum.values.sum() - total) > 1e-8 * total:
            raise _indefinite()
        return spectrum

    def sampler(self, space: Space) -> "Sampler":
        from lightning_dlrom.fields.vecchia import conditional_sampler
        from lightning_dlrom.nn.samplers import SeriesSampler

        mean, spectrum = evaluate(self.mean, space), self.spectrum(space)
        if spectrum is None:
            log.info("The kernel is too rough for a KL series on %d dofs: drawing by Vecchia's method.", space.size)
            kernel, points = self._kernel_on(space), space.coordinates
            positions = kernel.positions(points) if isinstance(kernel, Isotropic) else None
            return conditional_sampler(self._covariance(space), points, mean, positions)
        return SeriesSampler(mean, (_canonical(spectrum) * np.sqrt(spectrum.values)).T)

    def signature(self, space: Space) -> list[Array]:
        points, covariance = space.coordinates, self._covariance(space)
        anchors = points[np.random.default_rng(0).integers(space.size, size=8)]
        rows = covariance(anchors[:, None], points[None])
        return [evaluate(self.mean, space), covariance(points, points), rows]

    def _kernel_on(self, space: Space) -> Covariance:
        return self.kernel.repeating(space.field().periods) if isinstance(self.kernel, Isotropic) else self.kernel

    def _covariance(self, space: Space) -> Covariance:
        return partial(_checked, self._kernel_on(space))


def _checked(kernel: Covariance, x: Array, y: Array) -> Array:
    if not x.shape[-1]:
        raise InputError("A Gaussian field needs a space whose dofs have coordinates.")
    values = np.asarray(kernel(x, y), dtype=np.float64)
    shape = np.broadcast_shapes(x.shape[:-1], y.shape[:-1])
    if values.shape != shape or not np.isfinite(values).all():
        raise InputError(
            f"The kernel must give one finite value for each pair of points: shape {shape}, not "
            f"{values.shape}. Its arguments broadcast, so reduce over the last axis (axis=-1)."
        )
    return values


def _factor(covariance: Covariance, points: Array, max_rank: int) -> Array | None:
    """Rows L with LᵀL = C by pivoted Cholesky, or None if that takes more than `max_rank`."""
    remaining = covariance(points, points).copy()
    largest = remaining.max()
    factor = np.empty((max_rank, len(points)))
    for rank in range(max_rank):
        pivot = remaining.argmax()
        if largest <= 0 or remaining.min() < -1e-6 * largest:
            raise _indefinite()
        if remaining[pivot] <= LOST_VARIANCE * largest:
            return factor[:rank]
        column = covariance(points[pivot][None], points) - factor[:rank, pivot] @ factor[:rank]
        factor[rank] = column / np.sqrt(remaining[pivot])
        remaining -= factor[rank] ** 2
    return None


def _indefinite() -> InputError:
    return InputError(
        "The kernel is not positive semi-definite on this mesh, so it is no covariance. Check its formula."
    )


def _canonical(spectrum: Spectrum) -> Array:
    """The modes, with the signs and rotations that an eigensolver leaves open fixed."""
    values, modes = spectrum.values, spectrum.modes.copy()
    clusters = np.split(np.arange(len(values)), np.flatnonzero(values[1:] < (1 - 1e-6) * values[:-1]) + 1)
    reference = np.random.default_rng(0).standard_normal((max(map(len, clusters)), len(modes)))
    for cluster in clusters:
        left, _, right = np.linalg.svd(modes[:, cluster].T @ reference[: len(cluster)].T)
        modes[:, cluster] = modes[:, cluster] @ (left @ right)
    return modes
