"""This library beside its peers: the same snapshots, threads and time, over three seeds.

Each peer's settings are searched on the first seed's validation split, and that search is not charged to it.
Our times include compression and all set-up. Only our rows that say so use a problem's symmetries.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.common import PROBLEMS, RESULTS, configured, errors_of, seconds_of, show, timed_fit
from benchmarks.peers import CHOICES, FNO_SETTINGS, Setting, fno
from lightning_dlrom import figures
from lightning_dlrom.snapshots import Side, Snapshots

# n is free, as the peers' ranks are, except on Darcy. These were chosen on the first seed's validation split.
LATENT_DIMS = {"darcy": 16, "rough": 128, "burgers": 128, "elasticity": 48, "heat": 64, "two-phase": 256}


def fresh(snapshots: Snapshots, symmetries: bool) -> Snapshots:
    """The same set with no statistics cached, so that each contender pays for its own."""

    def side(old: Side) -> Side:
        return Side(old.rows, old.space, old.splits, old.symmetries if symmetries else [])

    return replace(snapshots, inputs=side(snapshots.inputs), outputs=side(snapshots.outputs))


def searched(error: Callable[[Setting], float], choices: dict[str, list[Any]]) -> Setting:
    """Try each option's other values in turn, keeping what helps."""
    best = {key: values[0] for key, values in choices.items()}
    lowest = error(best)
    for key, values in choices.items():
        for value in values[1:]:
            if (found := error({**best, key: value})) < lowest:
                best, lowest = {**best, key: value}, found
    return best


def tune(snapshots: Snapshots, figure: str, seconds: float) -> dict[str, tuple[Callable[..., Any], Setting]]:
    """Each peer with its best setting."""

    def error(peer: Callable[..., Any], setting: Setting) -> float:
        try:
            return errors_of(peer(snapshots, seconds / 2, **setting), snapshots, "val")[figure] or np.inf
        except np.linalg.LinAlgError:
            return np.inf

    tuned = {
        name: (peer, searched(lambda s, p=peer: error(p, s), choices)) for name, (peer, choices) in CHOICES.items()
    }
    if snapshots.outputs.space.field().grid and len(snapshots.inputs.space.fields) == 1:
        tuned["FNO"] = fno, min(FNO_SETTINGS, key=lambda setting: error(fno, setting))
    print({name: setting for name, (_, setting) in tuned.items()}, flush=True)
    return tuned


def ours(line: str, data: Any, snapshots: Snapshots, seconds: float) -> tuple[Callable[..., Any], float]:
    """A fit that takes about `seconds` in all."""
    model, _, options = configured(line)
    data._loaded, start = snapshots, time.perf_counter()
    model.build(data)
    left = max(1.0, seconds - 1.3 * (time.perf_counter() - start))
    timed_fit(model, data, options, max_time={"seconds": left})
    rom = model.surrogate()
    return rom, time.perf_counter() - start


def run(name: str, seconds: float, seeds: int) -> None:
    """One problem: a table, and pictures of error against training time and against query cost."""
    recipe, figure = PROBLEMS[name]
    results: dict[str, list[list[float]]] = defaultdict(list)
    for seed in range(seeds):
        line = f"{recipe} --data.seed {seed} --seed_everything {seed} --model.latent_dim {LATENT_DIMS[name]}"
        data = configured(line)[1]
        snapshots = data.load()
        mu = snapshots.inputs.take(snapshots.inputs.splits["test"][:128])

        def record(label: str, predict: Callable[..., Any], took: float, snapshots=snapshots, mu=mu) -> None:
            shaped = mu.reshape(-1, *snapshots.inputs.space.shape)
            cost = seconds_of(lambda: predict(shaped), 0.1) / len(mu)
            results[label].append([100 * errors_of(predict, snapshots)[figure], took, 1e6 * cost])

        if seed == 0:
            tuned = tune(fresh(snapshots, False), figure, seconds)
        for label, (peer, setting) in tuned.items():
            torch.manual_seed(seed)
            start = time.perf_counter()
            predict = peer(fresh(snapshots, False), seconds, **setting)
            record(label, predict, time.perf_counter() - start)
        record("ours, briefly", *ours(line, data, fresh(snapshots, False), seconds / 5))
        record("ours", *ours(line, data, fresh(snapshots, False), seconds))
        if snapshots.inputs.symmetries:
            record("ours, with symmetries", *ours(line, data, fresh(snapshots, True), seconds))

    medians = {label: np.median(rows, axis=0) for label, rows in results.items()}
    best = min(medians[label][0] for label in tuned)
    rows = [
        [label, m[0], *np.quantile(np.array(results[label])[:, 0], [0, 1]), m[1], m[2], best / m[0]]
        for label, m in medians.items()
    ]
    show(f"peers {name}", ["", f"{figure} %", "least", "most", "fit s", "query µs", "best peer / this"], rows)
    for column, axis in ((1, "training seconds"), (2, "microseconds a query")):
        marks = zip(medians.items(), "s^vDPo*X", strict=False)
        points = [figures.Curve(label, [m[column]], [m[0]], mark) for (label, m), mark in marks]
        (RESULTS / f"{name} against {axis}.png").write_bytes(figures.curves(points, axis, f"{figure} error, %"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(LATENT_DIMS))
    parser.add_argument("--seconds", type=float, default=20, help="for each network")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for problem in arguments.problems:
        run(problem, arguments.seconds, arguments.seeds)
