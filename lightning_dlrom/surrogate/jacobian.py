"""Derivatives of a map of flat rows, a block at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_dlrom.errors import InputError

Map = Callable[[Tensor], Tensor]

# The most entries of a whole Jacobian: 2 GB in float64.
MOST_ENTRIES = 2**28
# About so many values of a field are differentiated at once. A network keeps many times that on the way.
BLOCK_VALUES = 2**17


def whole(function: Map, rows: Tensor, outputs: int) -> Tensor:
    """∂fᵢ/∂xⱼ by row, i and j. It takes a pass for each input or for each output, whichever are fewer."""
    count, inputs = rows.shape
    if count * outputs * inputs > MOST_ENTRIES:
        raise InputError(
            f"The Jacobian would have {count} × {outputs} × {inputs} entries, which is too many to hold. Pass "
            "`directions`, or fewer samples. For the gradient of one number, call the surrogate on a tensor and use "
            "`backward`."
        )
    identity = torch.eye(min(inputs, outputs), dtype=rows.dtype, device=rows.device)
    if inputs <= outputs:
        return along(function, rows, identity, outputs)

    def pulled_back(x: Tensor, weights: Tensor) -> Tensor:
        value, pull, *_ = torch.func.vjp(function, x)
        return pull(weights.to(value.dtype))[0]

    return _for_all_pairs(pulled_back, rows, identity, inputs)


def along(function: Map, rows: Tensor, directions: Tensor, outputs: int) -> Tensor:
    """d/ds fᵢ(x + s vⱼ) at s = 0 by row, i and j, for the rows vⱼ of `directions`."""

    def pushed(x: Tensor, v: Tensor) -> Tensor:
        return torch.func.jvp(function, (x,), (v,))[1]

    return _for_all_pairs(pushed, rows, directions.to(rows), max(rows.shape[1], outputs)).mT


def _for_all_pairs(product: Callable[[Tensor, Tensor], Tensor], rows: Tensor, others: Tensor, width: int) -> Tensor:
    """product(x, v) by row x and row v of the others. The pairs are one batch, so any network can take them."""
    pairs = torch.arange(len(rows) * len(others), device=rows.device)
    blocks = pairs.split(max(1, BLOCK_VALUES // width))
    products = torch.cat([product(rows[block // len(others)], others[block % len(others)]) for block in blocks])
    return products.reshape(len(rows), len(others), products.shape[1])
