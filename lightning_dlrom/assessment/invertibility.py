"""Estimates of how monotone and how bilipschitz a map is. They come from samples, so they certify nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spectra import pod

MAX_SAMPLES = 1000


@dataclass(frozen=True)
class Invertibility:
    """What pairs of samples show of a map F. The true constants can only be further apart.

    Attributes:
        monotonicity: The least ⟨F(x) − F(y), x − y⟩ / ‖x − y‖².
        lower: The least ‖F(x) − F(y)‖ / ‖x − y‖.
        upper: The greatest such ratio.
        recovered: The least share of a leading input mode that the outputs explain linearly. A fold makes it small.
        remainder: ‖F(x) − x‖ / ‖x‖ on the inputs' trailing modes. It is small if F is identity plus compact.
    """

    monotonicity: float
    lower: float
    upper: float
    recovered: float
    remainder: float

    @classmethod
    def of_pairs(cls, x: Array, y: Array, space: Space) -> "Invertibility":
        """From flat rows x and y = F(x), in a space's inner product."""
        x, y = x[:MAX_SAMPLES], y[:MAX_SAMPLES]
        x, y = x - x.mean(axis=0), y - y.mean(axis=0)

        def between(a: Array, b: Array) -> Array:
            products = a @ (space.gram @ b.T)
            return (np.add.outer(products.diagonal(), products.diagonal()) - products - products.T)[
                np.triu_indices(len(a), 1)
            ]

        apart = between(x, x)
        distinct = apart > 1e-10 * apart.max(initial=0.0)
        if not distinct.any():
            raise InputError("Estimating a map's constants needs at least two different inputs.")
        ratios = np.sqrt(between(y, y)[distinct].clip(0) / apart[distinct])

        spectrum = pod(lambda: [x], space.gram, 64)
        spectrum = spectrum.truncated(spectrum.rank_for(1e-6))
        before, after = spectrum.coefficients(x), spectrum.coefficients(y)
        leading, trailing = max(1, min(8, len(x) // 10)), slice(spectrum.rank // 2, None)
        features = pod(lambda: [y], space.gram, 2 * leading).coefficients(y)
        missed = before[:, :leading] - features @ np.linalg.lstsq(features, before[:, :leading])[0]
        recovered = 1 - ((missed**2).sum(axis=0) / (before[:, :leading] ** 2).sum(axis=0)).max()
        # With few modes in all, every map is identity plus compact.
        remainder = (
            np.linalg.norm((after - before)[:, trailing]) / np.linalg.norm(before[:, trailing])
            if spectrum.rank >= 16
            else 0.0
        )
        monotonicity = (between(x, y)[distinct] / apart[distinct]).min()
        return cls(*map(float, (monotonicity, ratios.min(), ratios.max(), recovered, remainder)))

    @classmethod
    def of_map(cls, function: Callable[[Array], Array], x: Array, space: Space) -> "Invertibility":
        """From any map of flat rows, at the given inputs."""
        return cls.of_pairs(x, np.asarray(function(x)), space)

    @classmethod
    def of_snapshots(cls, snapshots: Snapshots) -> "Invertibility":
        """From the training split, in the inputs' inner product."""
        require_one_space(snapshots)
        inputs, outputs = snapshots.inputs, snapshots.outputs
        some = inputs.splits["train"][: max(32, min(MAX_SAMPLES, 2**24 // inputs.space.size))]
        return cls.of_pairs(inputs.take(some), outputs.take(some), inputs.space)


def require_one_space(snapshots: Snapshots) -> None:
    """Refuse snapshots whose inputs and outputs differ in size."""
    inputs, outputs = snapshots.inputs.space.size, snapshots.outputs.space.size
    if inputs != outputs:
        raise InputError(
            f"An invertible operator maps a space to itself, but inputs have {inputs} values and outputs {outputs}. "
            "Use the DL-ROM for these data."
        )
