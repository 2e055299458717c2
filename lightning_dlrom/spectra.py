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
# Modes from the snapshots' products lose orthogonality as round-off over their share of the largest eigenvalue.
RESOLVED_BY_FEW = 1e-12
# A tail this far below the last mode is rounding. The smoothest fields' modes fall tenfold from one to the next.
RANK_GAP = 2e-3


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

    def exact_rank(self) -> int | None:
        """The number of modes after which nothing is left but rounding; None if the values only fade."""
        tails = self.tails
        ended = (tails[1:] < RANK_GAP * np.sqrt(self.values)) & (tails[1:] < RANK_GAP * tails[0])
        return int(ended.argmax()) + 1 if ended.any() else None

    def truncated(self, rank: int) -> "Spectrum":
        """The first `rank` eigenpairs."""
        return replace(self, values=self.values[:rank], modes=self.modes[:, :rank])

    def coefficients(self, rows: Array) -> Array:
        """⟨v, φᵢ⟩ for each row v."""
        return (self.gram @ rows.T).T @ self.modes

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
        span: Columns that span the leading modes. They may be linearly dependent, and are overwritten.
    """
    basis = np.eye(gram.shape[0]) if span is None else _well_conditioned(span, gram)
    weighted = gram @ basis
    projected = weighted.T @ covariance(weighted) if span is not None else gram @ covariance(weighted)
    values, vectors = scipy.linalg.eigh(projected, weighted if span is None else basis.T @ weighted)
    del weighted
    keep = np.flatnonzero(values > ROUND_OFF * max(values[-1], 0.0))[::-1]
    modes = vectors[:, keep] if span is None else basis @ vectors[:, keep]
    return Spectrum(values[keep], modes, total, gram)


def _well_conditioned(columns: Array, gram: sp.csr_array) -> Array:
    """A basis of their span that is orthonormal in M's diagonal, so that dofs of tiny weight amplify no round-off."""
    scale = np.sqrt(gram.diagonal())[:, None]
    columns *= scale
    basis = _orthonormal(columns)
    basis /= scale
    return basis


def _orthonormal(columns: Array) -> Array:
    basis: Array = scipy.linalg.qr(columns, mode="economic", overwrite_a=True, check_finite=False)[0]
    return basis


def pod(blocks: Callable[[], Iterable[Array]], gram: sp.csr_array, rank: int) -> Spectrum:
    """The uncentred POD of snapshots that arrive in blocks of rows.

    Randomized subspace iteration: it forms neither a dofs × dofs nor a snapshots × snapshots matrix.
    The tail at n is exactly the root mean square error of projecting these snapshots on n modes.

    Args:
        blocks: Starts a pass over the snapshots.
        gram: M.
        rank: The most modes to return.

    >>> snapshots = np.array([[3.0, 0.0], [0.0, 1.0]])
    >>> pod(lambda: [snapshots], sp.eye_array(2, format="csr"), rank=2).values.round(12)
    array([4.5, 0.5])
    """
    size, count, energy, rng = gram.shape[0], 0, 0.0, np.random.default_rng(0)
    span: Array = np.zeros((size, min(rank + max(16, rank // 8), size)), order="F")
    for rows in blocks():
        count += len(rows)
        columns = np.ascontiguousarray(rows.T)
        energy += np.vdot(columns, gram @ columns)
        span = _add_product(span, rows, rng.standard_normal((len(rows), span.shape[1])))

    def covariance(columns: Array) -> Array:
        result: Array = np.zeros(columns.shape, order="F")
        for rows in blocks():
            result = _add_product(result, rows, rows @ columns / count)
        return result

    span = span[:, :count]
    if span.shape[1] < min(size, count):
        span = _orthonormal(span)
        span = gram @ span
        span = covariance(span)
    return eigenpairs(covariance, gram, energy / count, span).truncated(rank)


def pod_of_few(rows: Array, gram: sp.csr_array, rank: int) -> Spectrum:
    """The same POD of snapshots S that are hardly more than the modes wanted, from the eigenpairs of S M Sᵀ / N.

    That is Sirovich's method of snapshots. It is several times quicker there, but resolves only tails above 10⁻⁶.

    >>> pod_of_few(np.array([[3.0, 0.0], [0.0, 1.0]]), sp.eye_array(2, format="csr"), rank=2).values.round(12)
    array([4.5, 0.5])
    """
    products = rows @ (gram @ rows.T) / len(rows)
    values, vectors = np.linalg.eigh(products)
    keep = np.flatnonzero(values > RESOLVED_BY_FEW * max(values[-1], 0.0))[::-1][:rank]
    modes = rows.T @ (vectors[:, keep] / np.sqrt(len(rows) * values[keep]))
    return Spectrum(values[keep], modes, float(np.trace(products)), gram)


def _add_product(total: Array, rows: Array, weights: Array) -> Array:
    """total + rowsᵀ weights, in place: on a large mesh a temporary of that size is costly."""
    return scipy.linalg.blas.dgemm(1.0, rows.T, weights, 1.0, total, overwrite_c=True)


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
