"""The parts of a surrogate that takes inputs from, or gives outputs on, other meshes."""

from typing import Any

import numpy as np
from torch import nn

from lightning_dlrom.nn.sparse import SparseMap
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.evaluation import transfer
from lightning_dlrom.surrogate.bounds import Calibration

NO_LAW = "it comes from `on`, and the law is on the training mesh. Draw with the surrogate that `on` was called on."


def on_other_meshes(rom: Any, inputs: Space | None, outputs: Space | None) -> dict[str, Any]:
    """The arguments of `Surrogate` for `rom.on(inputs, outputs)`."""
    device, bottleneck = next(rom.buffers()).device, rom.bottleneck
    before, after, spaces = [], [], [rom.input_space, rom.output_space]
    if inputs is not None:
        before, spaces[0] = [SparseMap(transfer(inputs, rom.input_space)).to(device)], inputs
        if rom.input_space.masked is not None:
            spaces[0] = _masked_like(rom.input_space, transfer(rom.input_space, inputs), inputs)
    if outputs is not None:
        matrix = transfer(rom.output_space, outputs)
        after, spaces[1] = [SparseMap(matrix).to(device)], _masked_like(rom.output_space, matrix, outputs)
        if not isinstance(bottleneck, str):
            bottleneck = bottleneck.moved(lambda: SparseMap(transfer(outputs, rom.output_space)).to(device))
    states, no_bound = [space.state() for space in spaces], Calibration.empty()._asdict()
    return {
        "network": nn.Sequential(*before, rom.network, *after),
        "guard": nn.Sequential(*before, rom.guard),
        "info": {**rom.info, "spaces": states, "calibration": no_bound},
        "derived": {name: one.on(spaces[0]) if before else one for name, one in rom.derived.items()},
        "bottleneck": bottleneck,
        "law": NO_LAW if before else rom.stored_law,
    }


def _masked_like(old: Space, interpolation: Any, new: Space) -> Space:
    """A space that is masked where its values are interpolated mostly from the masked points of another."""
    if old.masked is None:
        return new
    masked = np.flatnonzero(interpolation[:, old.masked].sum(axis=1) >= 0.5)
    return new.with_mask(masked) if len(masked) else new
