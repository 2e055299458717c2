"""Lightning's own validate, test and predict, and predictions from a saved surrogate."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.queries import read_queries
from lightning_dlrom.data.readers.source import listed
from lightning_dlrom.data.writers import Destination
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.report import Table
from lightning_dlrom.storage import write_json
from lightning_dlrom.surrogate import Surrogate, TrustWarning
from lightning_dlrom.workflows.fit import counts, restore
from lightning_dlrom.workflows.options import opened
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

_GIVE_CHECKPOINT = "Give the checkpoints/last.ckpt of a fit."


def validate(model: SurrogateModule, data: SnapshotDataModule, run: Run, ckpt_path: Path) -> None:
    """Measure a checkpoint's best weights on the validation split.

    Args:
        model: The kind of model.
        data: The snapshots of its fit.
        run: Where `metrics.json` goes.
        ckpt_path: The checkpoint.
    """
    _evaluate("validate", model, data, run, ckpt_path)


def test(model: SurrogateModule, data: SnapshotDataModule, run: Run, ckpt_path: Path) -> None:
    """Measure a checkpoint's best weights on the test split.

    Args:
        model: The kind of model.
        data: The snapshots of its fit.
        run: Where `metrics.json` goes.
        ckpt_path: The checkpoint.
    """
    _evaluate("test", model, data, run, ckpt_path)


def _evaluate(command: str, model: SurrogateModule, data: SnapshotDataModule, run: Run, path: Path) -> None:
    with run.open(command):
        restore(model, path, _GIVE_CHECKPOINT)
        model.attach(data)
        results = getattr(run.trainer(), command)(model, datamodule=data, verbose=False)[0]
        if run.is_main:
            errors: dict[str, dict[str, float | None]] = {}
            for key, value in results.items():
                _, name, figure = key.split("/")
                errors.setdefault(name, {})[figure] = value if np.isfinite(value) else None
            write_json(
                run.folder / "metrics.json", {"latent_dim": model.latent_dim, **counts(data.load()), "errors": errors}
            )
            print(Table(["", "value"], list(results.items())))
            run.announce("metrics.json")


def predict(
    model: SurrogateModule,
    data: SnapshotDataModule,
    run: Run,
    surrogate: Path | None = None,
    inputs: str | None = None,
    out: Path | None = None,
    ckpt_path: Path | None = None,
    classes: str | list[str] | None = None,
    inputs_axis: int | None = None,
) -> None:
    """Predict from a surrogate or a checkpoint: for a file of inputs, or else for the test split.

    Args:
        model: The kind of model, for a checkpoint.
        data: The snapshots of its fit, for a checkpoint.
        run: Where `predictions.npy` goes, if `out` is not given.
        surrogate: A saved surrogate.
        inputs: FILE[:KEY] of inputs.
        out: Where to write: .npy, .csv, .vtu, or with bounds and flags .npz, .h5, .mat or .pt.
        ckpt_path: A checkpoint, in place of a surrogate.
        classes: Your own network classes that the surrogate holds, each as module:Class.
        inputs_axis: The axis of `inputs` that counts samples, where its shape leaves that open.
    """
    if (surrogate is None) == (ckpt_path is None) or (surrogate is not None and inputs is None):
        raise InputError("Give --surrogate FILE with --inputs FILE, or else --ckpt_path FILE.")
    protection = run.protection.also_reading(surrogate, ckpt_path, inputs)
    destination = Destination(out or run.folder / "predictions.npy", protection, "--out" if out else "--run_dir")
    if surrogate is not None and inputs is not None and out is not None:
        _predict_file(opened(surrogate, classes), inputs, inputs_axis, destination)
        return
    with run.open("predict"):
        if ckpt_path is not None:
            restore(model, ckpt_path, _GIVE_CHECKPOINT)
            if inputs is None or model.calibration is None:  # A finished fit's checkpoint holds its bounds.
                model.attach(data)
        if inputs is not None:
            rom = opened(surrogate, classes) if surrogate else model.surrogate()
            _predict_file(rom, inputs, inputs_axis, destination)
        else:
            space = data.load().outputs.space
            destination.check(data.load().count("test"), space)
            batches: Any = run.trainer(devices=1, strategy="auto", logger=False).predict(model, datamodule=data)
            value = np.concatenate(batches)
            value = space.with_masked_as(np.nan, value.reshape(len(value), -1)).reshape(value.shape)
            print(destination.write({"value": value}, space))


def _predict_file(rom: Surrogate, inputs: str, axis: int | None, out: Destination) -> None:
    space = rom.input_space
    samples, single = read_queries(rom, inputs, axis)
    out.check(len(samples), rom.output_space)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", TrustWarning)
        # Blocks are sized by the inputs, so few parameters for a large field need smaller ones.
        size = max(1, 2**22 // max(space.size, rom.output_space.size))
        blocks = np.array_split(np.arange(len(samples)), -(-len(samples) // size))
        found = [rom.predict(samples[block].reshape(len(block), *space.shape)) for block in blocks]
    named = [prediction.arrays() for prediction in found]
    arrays = {name: np.concatenate([block[name] for block in named]) for name in named[0]}
    if notes and out.path.suffix not in (".npy", ".csv", ".vtu"):
        log.warning("%s", notes[0].message)
    if len(flagged := np.flatnonzero(arrays["flagged"])):
        log.warning(
            "%d of %d inputs are unlike the training inputs and may be far off: samples %s.",
            len(flagged),
            len(samples),
            listed(flagged),
        )
    print(out.write({name: array[0] if single else array for name, array in arrays.items()}, rom.output_space))
