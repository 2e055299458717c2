"""Query cost, Lightning's overhead, start-up, scaling, and the time to the paper networks' error."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import configured, errors_of, seconds_of, show, timed_fit
from benchmarks.side_by_side import fresh
from lightning_dlrom import Run, load
from lightning_dlrom.data.batches import SetBatch
from lightning_dlrom.training.soap import SOAP


def process(arguments: str) -> tuple[float, float]:
    """Wall seconds of a Python command, and the peak resident gigabytes of any one of its processes."""
    start, peak = time.perf_counter(), 0
    child = psutil.Popen([sys.executable, *arguments.split("|")], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while child.poll() is None:
        try:
            for each in (child, *child.children(recursive=True)):
                lines = Path(f"/proc/{each.pid}/status").read_text().splitlines()
                peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
            child.wait(0.25)
        except (psutil.Error, OSError):
            continue
    if child.returncode:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, peak / 1e6


def queries() -> None:
    """On one core, beside the tuned Firedrake solve, and beside an FNO of the size that its search chooses."""
    from benchmarks.peers import FNO_SETTINGS, fno

    warnings.simplefilter("ignore")
    model, data, options = configured("darcy")
    timed_fit(model, data, options)
    with tempfile.TemporaryDirectory() as folder:
        model.surrogate().save(path := f"{folder}/rom.pt")
        rom, mu, solver = load(path), data.load().inputs.rows[:2000], data.problem.solver("firedrake")
        first = f"import numpy, lightning_dlrom; lightning_dlrom.load('{path}')(numpy.zeros(2601))"
        commands = [
            "-c|import pytorch_lightning",
            "-m|recipes.darcy|--help",
            "-m|recipes.darcy|fit|--help",
            "-c|import torch",
            f"-c|{first}",
        ]
        times = [
            seconds_of(lambda c=c: subprocess.run([sys.executable, *c.split("|")], capture_output=True, check=True))
            for c in commands
        ]
    names = ["import Lightning", "--help", "fit --help", "import torch", "load and first query"]
    show(
        "start-up",
        ["", "seconds", "ratio"],
        [[n, t, t / times[0 if i < 3 else 3]] for i, (n, t) in enumerate(zip(names, times, strict=True))],
    )

    peer, single = fno(data.load(), 0.5, **FNO_SETTINGS[0]), mu.astype(np.float32)
    reader, writer = rom.network[0].weight, rom.network[-1].weight
    coefficients = torch.ones(len(mu), len(writer))
    torch.set_num_threads(1)
    with threadpool_limits(1):
        times = {
            "Firedrake solve": seconds_of(lambda: solver(mu[0])),
            "one query": seconds_of(lambda: rom(mu[0]), 1),
            "batch, float64": seconds_of(lambda: rom(mu)) / len(mu),
            "batch, float32": seconds_of(lambda: rom(single)) / len(mu),
            "batch, float32, checks off": seconds_of(lambda: rom(single, check=False)) / len(mu),
            "two basis products": seconds_of(lambda: (torch.from_numpy(single) @ reader.T, coefficients @ writer))
            / len(mu),
            "FNO, batch": seconds_of(lambda: peer(mu[:64])) / 64,
        }
    show(
        "queries",
        ["", "µs a sample", "solve / this"],
        [[name, 1e6 * t, times["Firedrake solve"] / t] for name, t in times.items()],
    )


def step_seconds(line: str, steps: int = 1000) -> tuple[float, float, float, float]:
    """Of preparation, a step under Lightning with W&B and checkpoints, a step of a bare loop, and an epoch."""
    model, data, options = configured(line)
    data.load()
    start = time.perf_counter()
    model.build(data)
    count = len(model.encoded.split("train").y)
    prepared, size = time.perf_counter() - start, data.batch_size or model.plan.batch_size
    optimizer, start = SOAP(model.networks.parameters(), 1e-3), time.perf_counter()
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if model.plan.single_thread else threads)
    for _ in range(steps):
        batch = SetBatch(data.load(), "train", torch.randint(count, (size,)).numpy(), torch.float32)
        optimizer.zero_grad()
        model.loss_of(batch).backward()
        optimizer.step()
    torch.set_num_threads(threads)
    bare = (time.perf_counter() - start) / steps

    from pytorch_lightning.callbacks import Timer

    timer = Timer()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(folder, {**options, "max_steps": steps, "callbacks": [timer]}, "offline")
        with run.open("fit"):
            run.trainer(model, run.folder / "last.ckpt").fit(model, data)
    step = timer.time_elapsed() / steps
    return prepared, step, bare, step * (count // size)


def scaling() -> None:
    """Ten times the dofs and ten times the snapshots, at one batch size."""
    base = "darcy --data.backend embedded --data.teacher none --data.batch_size 256 --model.architecture.kernel false"
    cases = {"2601 dofs, 1000 snapshots": (50, 1000), "25921 dofs": (160, 1000), "10000 snapshots": (50, 10000)}
    rows = [
        [name, *step_seconds(f"{base} --problem.cells {c} --data.n_snapshots {n}")] for name, (c, n) in cases.items()
    ]
    show("scaling", ["", "preparation s", "step s", "bare step s", "epoch s"], rows)


def large() -> None:
    """Darcy on 513² points from the command line, in a new cache."""
    rows = []
    for preset in ("", "|--preset|rough"):
        with tempfile.TemporaryDirectory() as folder:
            options = (
                f"--problem.cells|512|--data.n_snapshots|1000|--data.cache_dir|{folder}|--run_dir|{folder}/run{preset}"
            )
            seconds, peak = process(f"-m|recipes.darcy|fit|{options}")
            metrics = json.loads(Path(folder, "run/metrics.json").read_text())
        errors = [100 * metrics["errors"][name]["relative"] for name in ("pod", "rom")]
        rows.append([preset[10:] or "smooth", seconds, metrics["seconds"]["generate"], peak, *errors])
        show("large", ["", "seconds", "of which solving", "peak GB", "POD %", "DL-ROM %"], rows)


def paper() -> None:
    """`--preset paper` to its end, and the shortest of our fits whose validation error is as low."""
    rows = []
    for recipe, figure in (("burgers", "normalized"), ("darcy", "relative")):
        for steps in (None, 10, 20, 40, 80, 160, 320):
            model, data, options = configured(
                f"{recipe} --preset paper" if steps is None else f"{recipe} --data.symmetries false"
            )
            data._loaded = fresh(data.load(), False)
            seconds = timed_fit(model, data, options, **({} if steps is None else {"max_steps": steps}))
            rom = model.approximations()["rom"]
            val, test = (
                errors_of(lambda mu, f=rom: f(mu, None), data.load(), split)[figure] for split in ("val", "test")
            )
            if steps is None:
                target, baseline = val, seconds
            if val <= target:
                rows.append(
                    [
                        recipe,
                        "paper" if steps is None else f"default, {steps} steps",
                        seconds,
                        100 * test,
                        baseline / seconds,
                    ]
                )
                if steps is not None:
                    break
    show("paper networks", ["", "", "seconds", "error %", "ratio"], rows)


if __name__ == "__main__":
    parts = {"queries": queries, "scaling": scaling, "large": large, "paper": paper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
