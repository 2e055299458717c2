"""This library beside its peers: the same snapshots, threads and time, over three seeds.

Each peer's settings are searched on the first seed, by validation or leave-one-out, and that search is not charged to
it. It then learns from the training and validation splits, as our final model does.
Our times include compression and all set-up. Only our rows that say so use a problem's symmetries.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.common import PROBLEMS, RESULTS, configured, errors_of, seconds_of, show, timed_fit
from benchmarks.peers import FNO_SETTINGS, KERNEL_PEERS, Setting, fno, with_validation
from lightning_dlrom import figures
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.storage import write_text

# n is free, as the peers' ranks are, except on Darcy. These were chosen on the first seed's validation split.
LATENT_DIMS = {"darcy": 16, "rough": 256, "burgers": 128, "elasticity": 96, "heat": 128, "two-phase": 256}
DARCY_FREE = 48
HAVE_PAPER_NETWORKS = ("darcy", "rough", "burgers")
BRIEF_SECONDS = 1.0
PAPER = "paper's networks"
PEERS = [*KERNEL_PEERS, "FNO", PAPER]


def fresh(snapshots: Snapshots, symmetries: bool) -> Snapshots:
    """The same set with no statistics cached, so that each contender pays for its own."""

    def side(old: Side) -> Side:
        return Side(old.rows, old.space, old.splits, old.symmetries if symmetries else [])

    return replace(snapshots, inputs=side(snapshots.inputs), outputs=side(snapshots.outputs))


def tune(
    name: str, snapshots: Snapshots, seconds: float, peers: list[str]
) -> dict[str, tuple[Callable[..., Any], Setting]]:
    """Each peer with its best setting. The kernel peers' do not depend on time, and are kept for later runs."""
    figure = PROBLEMS[name][1]

    def error(setting: Setting) -> float:
        return errors_of(fno(snapshots, seconds / 2, **setting), snapshots, "val")[figure] or np.inf

    tuned = {}
    for label, peer in KERNEL_PEERS.items():
        if label in peers:
            kept = RESULTS / f"best setting of {label} on {name}.json"
            if not kept.exists():
                write_text(kept, json.dumps(peer.tuned(snapshots, figure)))
            tuned[label] = peer.fit, json.loads(kept.read_text())
    if "FNO" in peers and snapshots.outputs.space.field().grid and len(snapshots.inputs.space.fields) == 1:
        tuned["FNO"] = fno, min(FNO_SETTINGS, key=error)
    print({label: setting for label, (_, setting) in tuned.items()}, flush=True)
    return tuned


def ours(line: str, data: Any, snapshots: Snapshots, training: float) -> tuple[Callable[..., Any], float]:
    """A fit whose steps take so many seconds, and the seconds that all of it took."""
    model, _, options = configured(line)
    data._loaded, start = snapshots, time.perf_counter()
    timed_fit(model, data, options, max_time={"seconds": training})
    rom = model.surrogate()
    return rom, time.perf_counter() - start


def run(name: str, seconds: float, seeds: int, peers: list[str]) -> None:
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
            tuned = tune(name, fresh(snapshots, False), seconds, peers)
        for label, (peer, setting) in tuned.items():
            torch.manual_seed(seed)
            start = time.perf_counter()
            predict = peer(with_validation(snapshots), seconds, **setting)
            record(label, predict, time.perf_counter() - start)
        variants = {"ours": (line, False)}
        if snapshots.inputs.symmetries:
            variants["ours, with symmetries"] = line, True
        if name == "darcy":
            variants[f"ours, n = {DARCY_FREE}"] = f"{line} --model.latent_dim {DARCY_FREE}", False
        if name in HAVE_PAPER_NETWORKS and PAPER in peers:
            variants[PAPER] = f"{recipe} --preset paper --seed_everything {seed}", False
        for label, (options, symmetries) in variants.items():
            # A brief fit shows how much of the time goes on other things than steps.
            rom, took = ours(options, data, fresh(snapshots, symmetries), BRIEF_SECONDS)
            if label.startswith("ours") and not symmetries:
                record(f"{label}, briefly", rom, took)
            left = max(BRIEF_SECONDS, seconds - took + BRIEF_SECONDS)
            record(label, *ours(options, data, fresh(snapshots, symmetries), left))

    medians = {label: np.median(rows, axis=0) for label, rows in results.items()}
    best = min(m[0] for label, m in medians.items() if not label.startswith("ours"))
    rows = [
        [label, m[0], *np.quantile(np.array(results[label])[:, 0], [0, 1]), m[1], m[2], best / m[0]]
        for label, m in medians.items()
    ]
    show(f"peers {name}", ["", f"{figure} %", "least", "most", "fit s", "query µs", "best peer / this"], rows)
    for column, axis in ((1, "training seconds"), (2, "microseconds a query")):
        marks = zip(medians.items(), "s^vDP<>o*XphdH", strict=False)
        points = [figures.Curve(label, [m[column]], [m[0]], mark) for (label, m), mark in marks]
        (RESULTS / f"{name} against {axis}.png").write_bytes(figures.curves(points, axis, f"{figure} error, %"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(LATENT_DIMS))
    parser.add_argument("--seconds", type=float, default=16, help="for each network")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    for problem in arguments.problems:
        run(problem, arguments.seconds, arguments.seeds, arguments.peers)
