"""Lightning's own validate, test and predict, and predictions from a saved surrogate."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.queries import read_queries
from lightning_dlrom.data.readers.source import listed
from lightning_dlrom.data.shapes import SHAPES_ARE_INPUTS
from lightning_dlrom.data.writers import UNKEYED, Destination, Predicted
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.report import Table
from lightning_dlrom.snapshots import Rows
from lightning_dlrom.spaces import POINTS, Array, Space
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
    times: float | list[float] | None = None,
) -> None:
    """Predict from a surrogate or a checkpoint: for a file of inputs, or else for the test split.

    Args:
        model: The kind of model, for a checkpoint.
        data: The snapshots of its fit, for a checkpoint.
        run: Where `predictions.npy` goes, if `out` is not given.
        surrogate: A saved surrogate.
        inputs: FILE[:KEY] of inputs.
        out: Where to write: .npy, .csv, .vtu, or with bounds and flags .npz, .h5, .mat or .pt. Derived outputs go
            into the same file, or for .npy and .csv into files beside it.
        ckpt_path: A checkpoint, in place of a surrogate.
        classes: Your own network classes that the surrogate holds, each as module:Class.
        inputs_axis: The axis of `inputs` that counts samples, where its shape leaves that open.
        times: For a trajectory, a time or a list such as [0.1,0.25] within its range, in place of the saved times.
    """
    if (surrogate is None) == (ckpt_path is None) or (surrogate is not None and inputs is None):
        raise InputError("Give --surrogate FILE with --inputs FILE, or else --ckpt_path FILE.")
    at = None if times is None else np.array(times, np.float64, ndmin=1)
    if at is not None and not len(at):
        raise InputError("--times lists no time. Give one, or a list such as [0.1,0.25].")
    protection = run.protection.also_reading(surrogate, ckpt_path, inputs)
    destination = Destination(out or run.folder / "predictions.npy", protection, "--out" if out else "--run_dir")
    if surrogate is not None and inputs is not None and out is not None:
        _predict_file(opened(surrogate, classes), inputs, inputs_axis, destination, at)
        return
    with run.open("predict"):
        if ckpt_path is not None:
            restore(model, ckpt_path, _GIVE_CHECKPOINT)
            if inputs is None or model.calibration is None:  # A finished fit's checkpoint holds its bounds.
                model.attach(data)
        if inputs is not None:
            rom = opened(surrogate, classes) if surrogate else model.surrogate()
            _predict_file(rom, inputs, inputs_axis, destination, at)
        elif at is not None or data.load().derived:
            side = data.load().inputs
            _write_predictions(model.surrogate(), side.take(side.splits["test"]), destination, at)
        else:
            space = data.load().outputs.space
            destination.check(data.load().count("test"), space)
            batches: Any = run.trainer(devices=1, strategy="auto", logger=False).predict(model, datamodule=data)
            value = np.concatenate(batches)
            value = space.with_masked_as(np.nan, value.reshape(len(value), -1)).reshape(value.shape)
            print(destination.write({"value": value}, space))


def _predict_file(rom: Surrogate, inputs: str, axis: int | None, out: Destination, times: Array | None) -> None:
    samples, single = read_queries(rom, inputs, axis)
    _write_predictions(rom, samples, out, times, single)


def _write_predictions(
    rom: Surrogate, samples: Rows, out: Destination, times: Array | None, single: bool = False
) -> None:
    """Predict the solution and all derived outputs, and write them. A `single` sample gets no sample axis."""
    if times is not None and rom.output_space.times is None:
        raise InputError("This surrogate gives one state, not a trajectory. Leave out --times.")
    out.check(len(samples), _space_at(rom.output_space, times), rom.derived)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", TrustWarning)
        solution = _predicted(rom, samples, times)
        derived = {name: _predicted(one, samples, times) for name, one in rom.derived.items()}
    if notes and out.path.suffix not in (*UNKEYED, ".vtu"):
        log.warning("%s", notes[0].message)
    if len(flagged := np.flatnonzero(solution.arrays["flagged"])):
        log.warning(
            "%d of %d inputs are unlike the training inputs and may be far off: samples %s.",
            len(flagged),
            len(samples),
            listed(flagged),
        )
    if rom.info.get("origin", {}).get(SHAPES_ARE_INPUTS) and out.path.suffix == ".vtu":
        derived[POINTS] = Predicted({"value": samples[np.arange(len(samples))]}, rom.input_space)
    for one in (solution, *derived.values()) if single else ():
        one.arrays.update({name: array[0] for name, array in one.arrays.items()})
    print(out.write({**solution.arrays, **({} if times is None else {"times": times})}, solution.space, derived))


def _space_at(space: Space, times: Array | None) -> Space:
    """That of trajectories at other times. Any other space stays as it is."""
    return space if times is None or space.times is None else space.state_space().over(times)


def _predicted(rom: Surrogate, samples: Rows, times: Array | None) -> Predicted:
    """The values, bounds and flags of one output; if that is a trajectory, with its values at any given times."""
    space = _space_at(rom.output_space, times)
    # Blocks are sized by the inputs, so few parameters for a large field need smaller ones.
    size = max(1, 2**22 // max(rom.input_space.size, rom.output_space.size, space.size))
    named = []
    for block in np.array_split(np.arange(len(samples)), -(-len(samples) // size)):
        mu = samples[block].reshape(len(block), *rom.input_space.shape)
        named.append(rom.predict(mu).arrays())
        if space is not rom.output_space:
            named[-1]["value"] = rom.at(mu, times, check=False)
    return Predicted({name: np.concatenate([block[name] for block in named]) for name in named[0]}, space)
