"""The posterior of a problem's input, given point observations of its solution."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from lightning_dlrom import figures
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.data.observations import Observations, read_observations
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.figures import Curve
from lightning_dlrom.report import Section, Table, write_report
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.storage import atomic, write_json
from lightning_dlrom.uq import Likelihood, Posterior, ReducedMap
from lightning_dlrom.uq.diagnostics import MAX_RHAT, MIN_ESS
from lightning_dlrom.uq.digits import written
from lightning_dlrom.uq.posterior import infer_reduced
from lightning_dlrom.workflows.options import opened
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

# So many samples of the input are saved, in at most 512 MB.
SAVED_SAMPLES, SAVED_VALUES = 1000, 2**26
# Inputs are summed in blocks of 16 MB.
BLOCK_VALUES = 2**21
# These give the Laplace approximation's spread to about 1%.
LAPLACE_SAMPLES = 4000
# Enough to tell how far the readings move under the prior.
PRIOR_SAMPLES = 64
# A lighter mode is not listed: its few draws say little about it.
MIN_LISTED_WEIGHT = 0.001
# More modes than this are listed only in the files.
MAX_SHOWN_MODES = 8
# Sound readings are called unexplained once in so many runs.
MISFIT_RISK = 1e-4
# Several times the share of inputs from the training law that are flagged.
MAX_FLAGGED_SHARE = 0.1


def invert(
    data: ProblemDataModule,
    run: Run,
    surrogate: Path,
    observations: Path,
    noise: float | None = None,
    field: str | None = None,
    exact: bool = False,
    surrogate_error: bool = True,
    chains: int | None = None,
    steps: int | None = None,
    classes: str | list[str] | None = None,
) -> Posterior:
    """Infer the input from noisy point observations, with the problem's law as the prior.

    Args:
        data: The problem.
        run: Where the results go.
        surrogate: A surrogate of this very problem.
        observations: A table of coordinates, any time `t`, value and, optionally, noise.
        noise: The standard deviation where the table gives none; by default 1% of the values' root mean square.
        field: Which field of a mixed space was observed.
        exact: Correct the chains with the true solver, by delayed acceptance.
        surrogate_error: Measure the surrogate's error with a few solves at each mode, and correct it.
        chains: By default 128, or 8 if exact.
        steps: Of each chain; by default 3000, or 300 true solves if exact, and more if they have not mixed.
        classes: Your own network classes that the surrogate holds, each as module:Class.

    Returns:
        The posterior of the law's standard normal numbers. `posterior.npz` in the run folder has that of the input.
    """
    rom = opened(surrogate, classes)
    spline = rom.info.get("between_times") or {}
    seen = read_observations(observations, rom.output_space, noise, field, spline.get("degree"))
    with run.open("invert"), data.solver() as pool:
        data.check(rom)
        reduced = ReducedMap.of(rom, data.problem.joint_law().sampler(pool.input_space))
        if seen.assumed:
            _check_assumed_noise(seen, reduced)

        def true(xi: Tensor) -> Array:
            return pool(reduced.inputs(xi.numpy())) @ seen.matrix.T

        likelihood, solver = Likelihood(seen.values, seen.noise), true if exact or surrogate_error else None
        posterior = infer_reduced(
            reduced, seen.matrix, likelihood, solver, exact, data.seed, chains=chains, steps=steps, progress=True
        )
        xi = posterior.draws.reshape(-1, posterior.draws.shape[2])
        saved = np.random.default_rng(0).permutation(len(xi))[
            : min(SAVED_SAMPLES, SAVED_VALUES // rom.input_space.size)
        ]
        samples, predicted = reduced.inputs(xi[saved]), posterior.predict(torch.from_numpy(xi[saved])).numpy()
        listed = [mode for mode in posterior.modes if mode.weight >= MIN_LISTED_WEIGHT]
        modes = [{"weight": mode.weight, "misfit": mode.misfit} for mode in listed]
        summary = {
            "mixed": posterior.mixed,
            "rhat": posterior.rhat,
            "ess": posterior.ess,
            "acceptance": posterior.acceptance,
            "exact": exact,
            "tempered": posterior.tempered,
            "misfit": min(mode.misfit for mode in posterior.modes),
            "modes": modes if posterior.counted and posterior.mixed else None,
            "flagged_share": float(rom.guard(torch.from_numpy(samples)).double().mean()),
        }
        write_json(run.folder / "invert.json", summary)
        notes: list[Any] = [_verdict(posterior), *_notes(summary, len(seen.values)), *_spline_notes(seen, spline)]
        traces = [
            Curve(f"chain {i + 1}", np.arange(len(chain)), chain[:, 0]) for i, chain in enumerate(posterior.draws[:4])
        ]
        sections = [Section("Chains", [*notes, figures.curves(traces, "draw", "first coordinate of the law", log="")])]
        if posterior.mixed:
            arrays = _posterior_arrays(posterior, len(listed), reduced, rom.input_space)
            arrays |= {"predicted_mean": predicted.mean(axis=0), "predicted_std": predicted.std(axis=0)}
            with atomic(run.folder / "posterior.npz") as partial:
                np.savez(partial, samples=samples.reshape(-1, *rom.input_space.shape), **arrays)
            about_modes = _about_modes(posterior, arrays, rom.input_space)
            inputs = Section("Input", [*about_modes, *_input_parts(arrays, rom.input_space)])
            sections, notes = [inputs, _observation_section(arrays, seen), *sections], [*notes, *about_modes]
        write_report(run.folder / "report.html", f"{run.name}: posterior", sections)
        if not posterior.mixed:
            raise SolverError(f"{notes[0]} See {run.folder / 'report.html'}.")
        print("", *notes, "", sep="\n")
        run.announce("posterior.npz", "invert.json", "report.html")
        return posterior


def _check_assumed_noise(seen: Observations, reduced: ReducedMap) -> None:
    """Refuse a guess of the noise that hides all that the input does, as 1% of 300 K does for changes of 1 K."""
    xi = torch.from_numpy(np.random.default_rng(0).standard_normal((PRIOR_SAMPLES, reduced.sampler.dimension)))
    with torch.no_grad():
        spread = reduced.observed(seen.matrix)(xi).std(dim=0).numpy()
    if (seen.noise > spread).all():
        raise InputError(
            "No noise was given for some readings. The default, 1% of their root mean square, is more than the input "
            f"moves any of them (at most {spread.max():.2g}), so they would say nothing. Pass the sensors' standard "
            "deviation as --noise."
        )
    log.warning("No noise was given for some readings: taking 1% of their root mean square (see --noise).")


def _verdict(posterior: Posterior) -> str:
    """Whether there is an answer, and if not, why."""
    measures = f"R-hat {posterior.rhat:.3f}, effective sample size {posterior.ess:.0f}"
    if posterior.mixed:
        return f"The {'tempered populations' if posterior.tempered else 'chains'} have mixed: {measures}."
    if posterior.doubt:
        return (
            f"The chains have not mixed, so there is no answer: {posterior.doubt}. Check the noise, or fit a better "
            "surrogate."
        )
    return (
        f"The chains have not mixed, so there is no answer: {measures}, where at most {MAX_RHAT} and at least "
        f"{MIN_ESS} are needed. Raise --steps; if that does not help, check the noise, or fit a better surrogate."
    )


def _notes(summary: dict[str, Any], count: int) -> list[str]:
    notes = []
    if summary["misfit"] > chdtri(count, MISFIT_RISK):
        notes.append(
            f"No input explains the readings within their noise (χ² = {summary['misfit']:.3g} for "
            f"{count}). Check units and noise."
        )
    if summary["flagged_share"] > MAX_FLAGGED_SHARE and not summary["exact"]:
        notes.append(
            f"{summary['flagged_share']:.0%} of the samples are unlike the surrogate's training "
            "inputs. Confirm with --exact true."
        )
    return notes


def _spline_notes(seen: Observations, spline: dict[str, Any]) -> list[str]:
    """A warning if the spline in time may be off by more than the noise. True solves, at saved times, cannot tell."""
    error = spline.get("left_out_error", 0.0) * np.sqrt(np.mean(seen.values**2))
    if not (count := int((seen.is_between & (seen.noise < error)).sum())):
        return []
    return [
        f"{count} of the readings lie between saved times, where the spline may be off by about {error:.2g}. That is "
        "more than their noise, and the posterior does not allow for it. Save more times and fit again, or raise the "
        "noise."
    ]


def _posterior_arrays(posterior: Posterior, n_listed: int, reduced: ReducedMap, space: Space) -> dict[str, Any]:
    """The input's mean, spread and most probable value: in all, and in each of the heaviest modes."""
    best = reduced.inputs(posterior.laplace.mean[None].numpy())[0]

    def moments(rows: Array) -> Array:
        """The means of x − best and of its square; about `best`, so that nothing large cancels."""
        pieces = np.array_split(rows, math.ceil(len(rows) * space.size / BLOCK_VALUES))
        blocks = (reduced.inputs(piece) - best for piece in pieces if len(piece))
        return np.sum([[block.sum(axis=0), (block**2).sum(axis=0)] for block in blocks], axis=0) / len(rows)

    def spread(first: Array, second: Array) -> Array:
        return np.sqrt((second - first**2).clip(0))

    weights, rng = np.array([mode.weight for mode in posterior.modes]), np.random.default_rng(0)
    drawn, gaussian = [], []
    for number, mode in enumerate(posterior.modes):
        white = rng.standard_normal((math.ceil(mode.weight * LAPLACE_SAMPLES), len(mode.laplace.mean)))
        drawn.append(moments(posterior.draws[posterior.labels == number]))
        gaussian.append(moments(mode.laplace.colour(torch.from_numpy(white)).numpy()))
    whole, whole_gaussian = (np.tensordot(weights, parts, axes=1) for parts in (drawn, gaussian))
    overall = {"mean": best + whole[0], "std": spread(*whole), "map": best, "laplace_std": spread(*whole_gaussian)}
    by_mode: dict[str, Any] = {
        "mode_means": [best + first for first, _ in drawn],
        "mode_stds": [spread(*pair) for pair in drawn],
        "mode_maps": reduced.inputs(np.array([mode.laplace.mean.numpy() for mode in posterior.modes])),
    }
    return {
        **{name: x.reshape(space.shape) for name, x in overall.items()},
        **{name: np.reshape(x[:n_listed], (n_listed, *space.shape)) for name, x in by_mode.items()},
        "mode_weights": weights[:n_listed],
    }


def _scalars(space: Space) -> dict[str, int]:
    """The dof of each input that is a single number."""
    return {name: field.dofs.item() for name, field in space.fields.items() if field.dofs.size == 1}


def _about_modes(posterior: Posterior, arrays: dict[str, Any], space: Space) -> list[str | Table]:
    """How many modes there are, with the weight of each and where it lies."""
    count = len(arrays["mode_weights"])
    if not posterior.counted:
        return ["The modes could not be counted: use `samples`, since `map` and `laplace_std` describe only one."]
    if count == 1:
        far = " It is far from Gaussian: use `samples`, not `laplace_std`." if posterior.tempered else ""
        return [f"The posterior has one mode.{far}"]
    scalars, rows = _scalars(space), []
    for k in range(min(count, MAX_SHOWN_MODES)):
        mean, std = arrays["mode_means"][k].ravel(), arrays["mode_stds"][k].ravel()
        places = [f"{written(mean[i], std[i])} ± {std[i]:.2g}" for i in scalars.values()]
        rows.append([k + 1, f"{posterior.modes[k].weight:.1%}", posterior.modes[k].misfit, *places])
    return [
        f"The posterior has {count} separate modes, so its mean may lie between them. `mode_weights`, `mode_means`, "
        "`mode_stds` and `mode_maps` describe each.",
        Table(["mode", "weight", "χ²", *scalars], rows),
    ]


def _input_parts(arrays: dict[str, Any], space: Space) -> list[Table | bytes]:
    """A table of the inputs that are numbers, and pictures of those that are fields."""
    titles = {"mean": "posterior mean", "std": "posterior spread", "map": "most probable"}
    parts: list[Table | bytes] = []
    if scalars := _scalars(space):
        rows = [
            [name, *(written(arrays[k].flat[i], arrays["std"].flat[i]) for k in titles)] for name, i in scalars.items()
        ]
        parts.append(Table(["", *titles.values()], rows))
    if len(scalars) < len(space.fields):
        parts.append(figures.fields(space, {title: arrays[key].reshape(1, -1) for key, title in titles.items()}))
        if len(means := arrays["mode_means"][:MAX_SHOWN_MODES]) > 1:
            parts.append(figures.fields(space, {f"mode {k + 1}": x.reshape(1, -1) for k, x in enumerate(means)}))
    return parts


def _observation_section(arrays: dict[str, Any], seen: Observations) -> Section:
    columns = seen.points, seen.values, seen.noise, arrays["predicted_mean"], arrays["predicted_std"]
    rows = [
        [f"[{', '.join(map(written, point))}]", written(value, noise), float(noise), written(mean, noise), float(std)]
        for point, value, noise, mean, std in zip(*columns, strict=True)
    ]
    header = ["sensor", "observed", "noise", "predicted", "spread"]
    if seen.times is not None:
        header, rows = ["time", *header], [[written(time), *row] for time, row in zip(seen.times, rows, strict=True)]
    return Section("Observations", [Table(header, rows)])
