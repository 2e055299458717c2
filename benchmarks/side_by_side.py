"""This library beside its peers: the same snapshots and threads, on the recipes that it ships.

Each peer's settings are searched on the first seed, by validation or leave-one-out, and that search is not charged to
it. It then learns from the training and validation splits, as our final model does.
Ours is the recipe's fit with n left to it, and a network among the peers gets as many seconds as that took. Only our
rows that say so use a problem's symmetries.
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

NAMES = ["darcy", "rough", "burgers", "elasticity", "heat", "two-phase"]
HAVE_PAPER_NETWORKS = ("darcy", "rough", "burgers")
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


def ours(line: str, data: Any, snapshots: Snapshots, seconds: float | None) -> tuple[Any, float]:
    """A fit with any limit on its trials and steps, and the seconds that all of it took."""
    model, _, options = configured(line)
    data._loaded, start = snapshots, time.perf_counter()
    timed_fit(model, data, options, **({"max_time": {"seconds": seconds}} if seconds else {}))
    rom = model.surrogate()
    chosen = {name: model.choices[name].value for name in ("reduced_map", "answered_by") if name in model.choices}
    print(f"{line}: n = {rom.latent_dim}, {chosen}", flush=True)
    return rom, time.perf_counter() - start


def run(name: str, arguments: argparse.Namespace) -> None:
    """One problem: a table, and pictures of error against training time and against query cost."""
    recipe, figure = PROBLEMS[name]
    results: dict[str, list[list[float]]] = defaultdict(list)
    for seed in range(arguments.seeds):
        seeded = f"{recipe} --data.seed {seed} --seed_everything {seed} --data.teacher none"
        line = f"{seeded} --model.latent_dim auto"
        data = configured(line)[1]
        snapshots = data.load()
        mu = snapshots.inputs.take(snapshots.inputs.splits["test"][:128])

        def record(label: str, predict: Callable[..., Any], took: float, snapshots=snapshots, mu=mu) -> None:
            shaped = mu.reshape(-1, *snapshots.inputs.space.shape)
            cost = seconds_of(lambda: predict(shaped), 0.1) / len(mu)
            results[label].append([100 * errors_of(predict, snapshots)[figure], took, 1e6 * cost])

        record("ours", *ours(line, data, fresh(snapshots, False), arguments.seconds))
        seconds = results["ours"][-1][1]
        if arguments.symmetries and snapshots.inputs.symmetries:
            record("ours, with symmetries", *ours(line, data, fresh(snapshots, True), arguments.seconds))
        if name == "darcy":
            record("ours, at the paper's n", *ours(seeded, data, fresh(snapshots, False), arguments.seconds))
        if name in HAVE_PAPER_NETWORKS and PAPER in arguments.peers:
            record(PAPER, *ours(f"{seeded} --preset paper", data, fresh(snapshots, False), seconds))
        if seed == 0:
            tuned = tune(name, fresh(snapshots, False), seconds, arguments.peers)
        for label, (peer, setting) in tuned.items():
            torch.manual_seed(seed)
            start = time.perf_counter()
            predict = peer(with_validation(snapshots), seconds, **setting)
            record(label, predict, time.perf_counter() - start)

    medians = {label: np.median(rows, axis=0) for label, rows in results.items()}
    best = min((m[0] for label, m in medians.items() if not label.startswith("ours")), default=np.nan)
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
    parser.add_argument("problems", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, help="for our trials and steps, in place of the default length")
    parser.add_argument("--symmetries", action="store_true", help="also fit with the problem's symmetries")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    for problem in arguments.problems:
        run(problem, arguments)
