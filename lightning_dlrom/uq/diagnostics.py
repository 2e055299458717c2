"""Whether independent chains or populations agree."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_dlrom.spaces import Array
from lightning_dlrom.uq.laplace import Laplace

Labels = NDArray[np.integer]
"""The number of each draw's mode."""

# The customary limits for R-hat and the effective sample size.
MAX_RHAT = 1.05
MIN_ESS = 100
# So many leading coordinates, informed directions and modes are watched; ranking the draws of more would be slow.
WATCHED = 8
# Stands for an infinite R-hat, which JSON cannot hold.
STUCK_RHAT = 1e6


@dataclass(frozen=True)
class Sample:
    """Draws, and how far they can be trusted.

    Attributes:
        draws: ξ by chain and draw; or by population and particle, if `tempered`.
        rhat: The largest rank-normalised R-hat over the leading and the best informed directions, and the modes.
        ess: The smallest bulk effective sample size over them.
        acceptance: The share of proposals accepted; with delayed acceptance, by the second stage.
        tempered: Whether the draws come from tempered populations, because the chains did not mix.
        doubt: Why the draws cannot be trusted whatever R-hat says, or None.
    """

    draws: Array
    rhat: float
    ess: float
    acceptance: float
    tempered: bool
    doubt: str | None

    @property
    def mixed(self) -> bool:
        """Whether the draws can be trusted as a sample of the posterior."""
        return self.rhat <= MAX_RHAT and self.ess >= MIN_ESS and self.doubt is None


def diagnose(draws: Array, reference: Laplace, labels: Labels | None = None) -> tuple[float, float]:
    """R-hat and effective sample size, by ArviZ.

    Args:
        draws: ξ by chain and draw.
        reference: Gives the informed directions.
        labels: The mode of each draw, if there are several.

    Returns:
        The worst of each over the leading coordinates, the informed directions and the membership of modes.
    """
    from arviz_stats.base import array_stats

    columns = [draws[..., :WATCHED], draws @ reference.directions[:WATCHED].T.numpy()]
    traces = np.moveaxis(np.concatenate(columns, axis=-1), -1, 0)
    with np.errstate(all="ignore"):  # Chains that never moved have no variance.
        rhat, ess = array_stats.rhat(traces).max(), array_stats.ess(traces).min()
        if labels is not None and len(members := _memberships(labels)):
            # Ranks make nothing of zeros and ones, so these get the plain statistics.
            rhat = np.maximum(rhat, array_stats.rhat(members, method="split").max())
            ess = np.minimum(ess, array_stats.ess(members, method="mean").min())
    return float(np.nan_to_num(rhat, nan=STUCK_RHAT, posinf=STUCK_RHAT)), float(np.nan_to_num(ess))


def _memberships(labels: Labels) -> Array:
    """Whether each draw is in each mode: for the heaviest modes, and for any that holds half of some chain."""
    counts = np.stack([np.bincount(chain, minlength=labels.max() + 1) for chain in labels])
    heaviest = np.argsort(-counts.sum(axis=0))[:WATCHED]
    half_chain = labels.shape[1] / 2
    # A mode with fewer draws than that is too rare for R-hat, and one with all of them has no variance.
    watched = {mode for mode in heaviest if counts[:, mode].sum() >= half_chain}
    watched |= set(np.flatnonzero(counts.max(axis=0) >= half_chain)[:WATCHED])
    return np.array([labels == mode for mode in watched if counts[:, mode].sum() < labels.size], float)
