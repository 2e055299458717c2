"""Fits a scale that follows a network's error, on training and validation snapshots alone.

The scale decides only how tight a bound is, and how it fares off the training law: calibration makes any scale cover.
The constants were set on sixteen fits of 60 to 5000 snapshots, from two parameters to rough fields.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from scipy.spatial.distance import cdist, pdist
from torch import Tensor, nn

from lightning_dlrom.assessment.coordinates import NEGLIGIBLE, Coordinates, cases_of, some_rows
from lightning_dlrom.assessment.errors import field_norms, on_arrays
from lightning_dlrom.nn.scales import NUGGET, ClueReader, Clues, ErrorScale, Trend, Usual, multiquadric
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array, Indices

# The most rows that are read of a split, and the most that are kept as anchors. More gained under 5%.
ROWS, ANCHORS = 1000, 400
# The first mode of each band whose norm is a clue. The energy outside the modes is one more.
BANDS = (0, 3, 8, 15)
# Added before a logarithm is taken, as shares of the median, so that a value near zero has no great weight.
SIZE_FLOOR, ERROR_FLOOR = 0.2, 0.1
TINY = 1e-150
# Before any data, the error is taken to grow with this power of the prediction's size.
SIZE_POWER = 0.7
# A log error scatters by 0.5 about its trend, and an exponent by 0.3 about its prior: the ridge that this implies.
RIDGE = (0.5 / 0.3) ** 2
# The ridges among which leave-one-out chooses for the local part.
LOCAL_RIDGES = np.logspace(-3, 3, 13)
# The least power of the remoteness that is expected, even where new inputs fare as well as training ones.
LEAST_REMOTENESS_POWER = 0.5
# The share of inputs below which the trend is cut off; the quantiles of remoteness that are usual; the power of
# the remoteness by which the scale grows beyond them.
LOWEST, USUAL, STEEPNESS = 0.1, (0.1, 0.75), 2.0
# The quantile up to which a remoteness is usual among inputs of the same sizes. At 0.7 bounds were 5% wider.
USUAL_FOR_SIZE = 0.8


class _Sample(NamedTuple):
    """The clues of some snapshots, and their log errors with one column for each bound."""

    clues: Clues
    log_errors: Array


def errors_of(network: nn.Module, snapshots: Snapshots, split: Split) -> Iterator[tuple[Tensor, Tensor, Array]]:
    """Blocks of inputs, predictions and errors. Errors have a column for the whole, and each of several fields."""
    space = snapshots.outputs.space
    for mu, u in snapshots.blocks(split):
        value = on_arrays(network)(mu)
        error = u - value
        parts = [field_norms(space, error)] if len(space.fields) > 1 else []
        yield torch.from_numpy(mu), torch.from_numpy(value), np.column_stack([space.norm(error), *parts])


def fit_error_scale(network: nn.Module, snapshots: Snapshots, coordinates: Coordinates) -> ErrorScale:
    """A model of the logarithm of the error, in two steps.

    Training errors are many and show where the network is poor, unless it interpolates them. Validation errors are
    honest, but may be three. So the first give a trend, and the second correct it as far as their number allows.
    """
    splits, rows = snapshots.inputs.splits, some_rows(snapshots.count("train"), ROWS)
    anchors = some_rows(len(rows), ANCHORS)
    reader, anchors_remoteness = _reader(snapshots, coordinates, rows[anchors])
    some = snapshots.with_splits(train=splits["train"][rows], val=splits["val"][some_rows(len(splits["val"]), ROWS)])
    train, val = (_sample(network, reader, some, split) for split in ("train", "val"))
    train.clues.remoteness[anchors] = anchors_remoteness

    trend = _training_trend(train, anchors)
    _, case, rows_in_case = np.unique(cases_of(some, "val"), return_inverse=True, return_counts=True)
    # The rows of a case tell more than one row, and less than as many cases.
    trend = _corrected(trend, val, rows_in_case[case] ** -0.5)
    expected = np.concatenate([_expected(trend, sample.clues) for sample in (train, val)])
    usual = _usual(anchors_remoteness, np.log(trend.floors + train.clues.sizes[anchors]))
    return ErrorScale(reader, trend._replace(lowest=np.quantile(expected, LOWEST, axis=0)), usual, STEEPNESS)


def _usual(remoteness: Array, log_sizes: Array) -> Usual:
    """The limits of the anchors' remoteness: among them all, and above its regression on their sizes."""
    targets = np.broadcast_to(remoteness[:, None], log_sizes.shape[:2])
    slopes = _regression(log_sizes, targets, np.zeros(log_sizes.shape[1:]), np.ones(len(targets)))[1]
    ceiling = np.quantile(targets - (slopes * log_sizes).sum(axis=2), USUAL_FOR_SIZE, axis=0)
    least, most = np.quantile(remoteness, USUAL)[:, None]
    return Usual(least, most, ceiling, slopes)


def _reader(snapshots: Snapshots, coordinates: Coordinates, anchors: Indices) -> tuple[ClueReader, Array]:
    """What reads the clues, and the remoteness that each anchor would have without its own case."""
    width, modes, variances = coordinates.seen.shape[1], coordinates.modes, coordinates.variances
    # Halfway between the fields' own norm and the whitened one: small modes matter to the error too.
    weights = np.append(np.ones(modes.start), (variances / variances[:1]) ** 0.25)
    metric = np.eye(width, modes.stop) * weights
    distances = pdist(coordinates.seen[anchors] @ metric)
    metric /= np.median(distances[distances > 0]) if distances.any() else 1.0
    points = coordinates.seen[anchors] @ metric
    kernel = multiquadric(cdist(points, points, "sqeuclidean")) + NUGGET * np.eye(len(points))
    whitening = scipy.linalg.solve_triangular(np.linalg.cholesky(kernel), np.eye(len(points)), lower=True).T

    # The covariance of some anchors, given all others, is the inverse of their block of the precision matrix.
    remoteness, cases = np.empty(len(points)), coordinates.cases[anchors]
    for own in (cases == case for case in np.unique(cases)):
        remoteness[own] = np.log(np.linalg.inv(whitening[own] @ whitening[own].T).diagonal()) / 2

    edges = sorted({min(modes.start + first, modes.stop) for first in BANDS} | {modes.stop, width})
    bands = np.zeros((width, len(edges) - 1))
    for band, (start, stop) in enumerate(pairwise(edges)):
        bands[start:stop, band] = 1
    outputs = snapshots.outputs
    parts = [field.dofs.ravel() for field in outputs.space.fields.values()] if len(outputs.space.fields) > 1 else []
    masses, diagonal = np.zeros((outputs.space.size, 1 + len(parts))), outputs.space.gram.diagonal()
    for column, dofs in enumerate([np.arange(outputs.space.size), *parts]):
        masses[dofs, column] = diagonal[dofs]
    return ClueReader(coordinates.layer, metric, points, whitening, bands, outputs.mean, masses), remoteness


def _sample(network: nn.Module, reader: ClueReader, snapshots: Snapshots, split: Split) -> _Sample:
    blocks = [(*reader(mu, value), errors) for mu, value, errors in errors_of(network, snapshots, split)]
    # A network that gives no finite values is refused later, with a better message than a failed fit has.
    *clues, errors = (np.nan_to_num(np.concatenate(parts), posinf=0.0) for parts in zip(*blocks, strict=True))
    return _Sample(Clues(*clues), np.log(errors + ERROR_FLOOR * _typical(errors)))


def _typical(values: Array) -> Array:
    """A positive median over the samples, also where most are zero."""
    return np.maximum(np.median(values, axis=0), NEGLIGIBLE * values.mean(axis=0)) + TINY


def _expected(trend: Trend, clues: Clues) -> Array:
    of_sizes = (trend.powers * np.log(trend.floors + clues.sizes)).sum(axis=2)
    return trend.level + np.outer(clues.remoteness, trend.remoteness) + clues.nearness @ trend.nearness.T + of_sizes


def _prior_powers(shape: tuple[int, ...]) -> Array:
    powers = np.zeros(shape)
    powers[:, 0] = SIZE_POWER
    return powers


def _training_trend(train: _Sample, anchors: Indices) -> Trend:
    """Powers of the sizes, and then a kernel regression on what they leave. Training inputs have no remoteness."""
    floors = SIZE_FLOOR * _typical(train.clues.sizes)
    floors[:, 2:] += NEGLIGIBLE  # A band of the input may hold nothing but round-off.
    logs, zeros = np.log(floors + train.clues.sizes), np.zeros(len(floors))
    level, powers = _regression(logs, train.log_errors, _prior_powers(floors.shape), np.ones(len(logs)))
    trend = Trend(level, zeros, np.zeros((len(floors), len(anchors))), powers, floors, zeros)
    left = train.log_errors - _expected(trend, train.clues)
    return trend._replace(nearness=_kernel_regression(train.clues.nearness, anchors, left).T)


def _corrected(trend: Trend, val: _Sample, weights: Array) -> Trend:
    """A regression of the validation errors on the training trend, the remoteness and the sizes.

    With ρ the ratio of training to validation errors, its prior is ρ · trend + (1 − ρ²) · remoteness, and the
    rest of the size's power: the better the network fits its training data alone, the less they say.
    """
    expected = _expected(trend, val.clues)
    ratio = np.exp(np.median(expected - val.log_errors, axis=0).clip(None, 0))[:, None]
    of_remoteness = np.maximum(1 - ratio**2, LEAST_REMOTENESS_POWER)
    prior = np.hstack([ratio, of_remoteness, (1 - ratio) * _prior_powers(trend.powers.shape)])
    remoteness = np.broadcast_to(val.clues.remoteness[:, None], expected.shape)
    features = np.dstack([expected, remoteness, np.log(trend.floors + val.clues.sizes)])
    level, slopes = _regression(features, val.log_errors, prior, weights)
    share = slopes[:, :1]
    return trend._replace(
        level=level + share[:, 0] * trend.level,
        remoteness=slopes[:, 1],
        nearness=share * trend.nearness,
        powers=share * trend.powers + slopes[:, 2:],
    )


def _regression(features: Array, targets: Array, prior: Array, weights: Array) -> tuple[Array, Array]:
    """For each bound, the a and b that minimise Σᵢ wᵢ (a + b·xᵢ − yᵢ)² + RIDGE |b − prior|².

    Args:
        features: x, by sample, bound and feature.
        targets: y, by sample and bound.
        prior: By bound and feature.
        weights: w.
    """
    x_mean, y_mean = (np.average(values, axis=0, weights=weights) for values in (features, targets))
    x, y = features - x_mean, targets - y_mean
    normal = np.einsum("i,ibf,ibg->bfg", weights, x, x) + RIDGE * np.eye(x.shape[2])
    moments = np.einsum("i,ibf,ib->bf", weights, x, y) + RIDGE * prior
    slopes = np.linalg.solve(normal, moments[..., None])[..., 0]
    return y_mean - (slopes * x_mean).sum(axis=1), slopes


def _kernel_regression(kernel: Array, anchors: Indices, targets: Array) -> Array:
    """Weights w with kernel · w ≈ targets (Nyström's method), each column at its best ridge by leave-one-out."""
    values, vectors = np.linalg.eigh(kernel[anchors])
    kept = values > NUGGET * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    features = kernel @ whitening
    energies, rotation = np.linalg.eigh(features.T @ features)
    features = features @ rotation  # Now its columns are orthogonal.
    moments = features.T @ targets

    def left_out_error(ridge: float) -> Array:
        leverage = features**2 @ (1 / (energies + ridge))
        residuals = targets - features @ (moments / (energies + ridge)[:, None])
        return np.square(residuals / (1 - leverage)[:, None]).mean(axis=0)

    ridges = LOCAL_RIDGES[np.argmin([left_out_error(ridge) for ridge in LOCAL_RIDGES], axis=0)]
    return whitening @ rotation @ (moments / (energies[:, None] + ridges))
