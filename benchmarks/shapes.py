"""The default fit on PINA's holed Poisson, beside a tuned kernel on the reference mesh."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import errors_of, show, timed_fit
from benchmarks.peers.search import KERNEL_PEERS
from benchmarks.peers.transforms import with_validation
from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import POINTS


def kernel_error(snapshots: Snapshots, figure: str) -> float:
    """In per cent."""
    peer, plain = KERNEL_PEERS["tuned kernel"], replace(snapshots, derived={})
    predict = peer.fit(with_validation(plain), 0.0, **peer.tuned(plain, figure))
    return 100 * errors_of(predict, snapshots)[figure]


def compare(name: str, model: DLROM, data: Any) -> None:
    """Show both errors of the solution and of each derived output."""
    snapshots = data.load()
    torch.manual_seed(0)
    seconds = timed_fit(model, data)
    rom, rows = model.surrogate(), []
    for output, ours in {"solution": rom, **rom.derived}.items():
        pairs = replace(snapshots, outputs=snapshots.derived.get(output, snapshots.outputs))
        figure = "centered" if output == POINTS else "relative"
        error, rival = 100 * errors_of(on_arrays(ours.network), pairs)[figure], kernel_error(pairs, figure)
        rows.append([output, figure, error, rival, error / rival])
    print(f"{snapshots.count('test')} of {len(snapshots.inputs.rows)} samples test; the fit took {seconds:.0f} s")
    show(name, ["", "figure", "fit %", "tuned kernel %", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="PINA's holed_poisson.pt")
    keys, file = {"inputs": "mu", "outputs": "u", "points": "x,y", "cells": "triang"}, parser.parse_args().file
    given = {option: f"{file}:{key}" for option, key in keys.items()}
    compare("holed", DLROM(), ArrayDataModule(**given, test_fraction=0.7))
