"""The directions along which solutions are differentiated.

A law maps standard normal numbers ξ to inputs. Its axes are the directions of ξ that move the input most.
"""

import numpy as np
import torch
from torch.autograd.functional import jvp, vjp

from lightning_dlrom.assessment.jacobian import MOST_AXES
from lightning_dlrom.fields import draw
from lightning_dlrom.nn.samplers import Sampler
from lightning_dlrom.spaces import Array, Space

# The axes leave out at most this share of the input's deviation, unless that would take more than `MOST_AXES`.
LEFT_OUT = 1e-4
# Further directions that the search for them carries along, and the draws that measure each input's spread.
SPARE, DRAWS = 28, 32


def leading_axes(sampler: Sampler, space: Space) -> Array:
    """Orthonormal directions of ξ, one in each row. A law of jumps, such as two phases, has none."""
    weights = _equal_weights(sampler, space)
    span = np.eye(sampler.dimension)
    if sampler.dimension > MOST_AXES + SPARE:  # Two rounds of subspace iteration on the law's derivative at ξ = 0.
        span = np.random.default_rng(0).standard_normal((MOST_AXES + SPARE, sampler.dimension))
        for _ in range(2):
            moves = weights * directions(sampler, np.zeros(sampler.dimension), span)
            pulled = vjp(sampler, torch.zeros(span.shape).double(), torch.from_numpy(weights * (moves @ space.gram)))[1]
            span = np.linalg.qr(pulled.numpy().T)[0].T
    moves = weights * directions(sampler, np.zeros(sampler.dimension), span)
    variances, rotation = np.linalg.eigh(moves @ space.gram @ moves.T)
    count = int((np.cumsum(variances) > LEFT_OUT**2 * variances.sum()).sum())
    return (rotation.T @ span)[::-1][: min(count, MOST_AXES)].copy()


def directions(sampler: Sampler, xi: Array, axes: Array) -> Array:
    """The change of the input at ξ along each axis, one in each row."""
    at = torch.from_numpy(xi).repeat(len(axes), 1)
    changes: Array = jvp(sampler, at, torch.from_numpy(np.ascontiguousarray(axes)))[1].numpy()
    return changes


def _equal_weights(sampler: Sampler, space: Space) -> Array:
    """A factor for each dof that makes every named input vary by 1, whatever its unit."""
    samples, weights = draw(sampler, 0, range(DRAWS)), np.zeros(space.size)
    samples -= samples.mean(axis=0)
    energies = (samples * (samples @ space.gram)).mean(axis=0)
    for field in space.fields.values():
        weights[field.dofs] = (energies[field.dofs].sum() or 1.0) ** -0.5
    return weights
