"""Eigenpairs of covariance operators in a weighted inner product, and their tails.

Karhunen-Loève (KL) expansions and proper orthogonal decomposition (POD) are one problem:
C M φ = λ φ with φᵀMφ = 1, where C is a kernel matrix or the second moment of snapshots.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from lightning_dlrom.spaces import Array

# Eigenvalues this far below the largest are round-off, and their modes are noise.
ROUND_OFF = 1e-14


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The leading eigenpairs of a covariance operator.

    Attributes:
        values: λ₁ ≥ λ₂ ≥ …
        modes: φᵢ as columns, orthonormal in `gram`.
        total: The sum of all eigenvalues, including those that were not computed.
        gram: M.
    """

    values: Array
    modes: Array
    total: float
    gram: sp.csr_array

    @property
    def rank(self) -> int:
        """The number of modes."""
        return len(self.values)

    @property
    def tails(self) -> Array:
        """√Σ_{i>n} λᵢ for n = 0, …, rank."""
        rest = self.total - self.values.sum()
        rest = rest if rest > ROUND_OFF * self.total else 0.0
        return np.sqrt(np.append(np.cumsum(self.values[::-1])[::-1], 0.0) + rest)

    def rank_for(self, tolerance: float) -> int:
        """The fewest modes whose tail is within `tolerance` of √total; `rank` if none is."""
        return min(int(np.sum(self.tails > tolerance * np.sqrt(self.total))), self.rank)

    def truncated(self, rank: int) -> "Spectrum":
        """The first `rank` eigenpairs."""
        return replace(self, values=self.values[:rank], modes=self.modes[:, :rank])

    def coefficients(self, rows: Array) -> Array:
        """⟨v, φᵢ⟩ for each row v."""
        return rows @ (self.gram @ self.modes)

    def project(self, rows: Array) -> Array:
        """The orthogonal projection of each row on the modes."""
        return self.coefficients(rows) @ self.modes.T


def eigenpairs(
    covariance: Callable[[Array], Array], gram: sp.csr_array, total: float, span: Array | None = None
) -> Spectrum:
    """Solve C M φ = λ φ in the span of given columns, or in the whole space (Rayleigh-Ritz).

    Args:
        covariance: The map X ↦ CX.
        gram: M.
        total: The trace of CM.
        span: Columns that span the leading modes. They may be linearly dependent.
    """
    basis = np.eye(gram.shape[0]) if span is None else _orthonormal(span)
    weighted = gram @ basis
    projected = weighted.T @ covariance(weighted) if span is not None else gram @ covariance(weighted)
    values, vectors = scipy.linalg.eigh(projected, weighted if span is None else basis.T @ weighted)
    keep = np.flatnonzero(values > ROUND_OFF * max(values[-1], 0.0))[::-1]
    modes = vectors[:, keep] if span is None else basis @ vectors[:, keep]
    return Spectrum(values[keep], modes, total, gram)


def _orthonormal(columns: Array) -> Array:
    basis: Array = scipy.linalg.qr(columns, mode="economic", check_finite=False)[0]
    return basis


def pod(blocks: Callable[[], Iterable[Array]], gram: sp.csr_array, rank: int, tolerance: float = 0.0, least: int = 0) -> Spectrum:
    """The uncentred POD of snapshots that arrive in blocks of rows.

    Randomized subspace iteration: it forms neither a dofs × dofs nor a snapshots × snapshots matrix.
    The tail at n is exactly the root mean square error of projecting these snapshots on n modes.

    Args:
        blocks: Starts a pass over the snapshots.
        gram: M.
        rank: The most modes to return.
        tolerance: Stop at the first rank whose tail is within this share of √total.
        least: But not before this rank.

    >>> snapshots = np.array([[3.0, 0.0], [0.0, 1.0]])
    >>> pod(lambda: [snapshots], sp.eye_array(2, format="csr"), rank=2).values.round(12)
    array([4.5, 0.5])
    """
    size, count, energy = gram.shape[0], 0, 0.0
    for rows in blocks():
        count += len(rows)
        energy += np.einsum("ij,ji->", rows, gram @ rows.T)

    def covariance(columns: Array) -> Array:
        result = np.zeros_like(columns)
        for rows in blocks():
            result += rows.T @ (rows @ columns)
        return result / count

    rng = np.random.default_rng(0)
    # Smooth data are done after one small attempt, so try that before the full rank.
    for attempt in sorted({min(rank, max(64, least)), rank}) if tolerance else [rank]:
        width = min(attempt + max(16, attempt // 8), size, count)
        span = sum(rows.T @ rng.standard_normal((len(rows), width)) for rows in blocks())
        span = np.asarray(span)
        if width < min(size, count):
            span = covariance(gram @ _orthonormal(span))
        spectrum = eigenpairs(covariance, gram, energy / count, span).truncated(attempt)
        needed = max(least, spectrum.rank_for(tolerance)) if tolerance else spectrum.rank
        if needed < attempt:
            break
    return spectrum.truncated(needed)


def slope(values: Array, dimensions: Array | None = None) -> float | None:
    """The least-squares slope of log(values) over log(n), n = 1, 2, … by default.

    It is None unless at least two values are positive.

    >>> round(slope(np.arange(1.0, 7.0) ** -1.5), 12)
    -1.5
    """
    n = np.arange(1, len(values) + 1) if dimensions is None else dimensions
    positive = values > 0
    if positive.sum() < 2:
        return None
    return float(np.polyfit(np.log(n[positive]), np.log(values[positive]), 1)[0])
