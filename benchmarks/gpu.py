"""The GPU check: fits Darcy in each precision and strategy, and compares the saved surrogate with the CPU's answer."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import seconds_of, show
from lightning_dlrom import load
from lightning_dlrom.fields import GaussianField, draw

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the check itself")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("No CUDA device was found, so nothing was checked.")
    cases = {
        precision: (f"--trainer.precision {precision}", 0.004) for precision in ("32-true", "bf16-mixed", "64-true")
    }
    if torch.cuda.device_count() > 1:
        cases["ddp"] = "--trainer.devices 2 --trainer.strategy ddp", 0.004
        cases["fsdp"] = "--trainer.devices 2 --trainer.strategy fsdp --preset paper", 0.5
    rows = []
    for name, (options, limit) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            line = f"-m recipes.darcy fit --run_dir {folder} --trainer.accelerator {device} --trainer.max_steps 1000"
            subprocess.run([sys.executable, *line.split(), *options.split()], check=True)
            metrics, rom = json.loads(Path(folder, "metrics.json").read_text()), load(f"{folder}/surrogate.pt")
        mu = draw(GaussianField().sampler(rom.input_space), 1, range(4096))
        expected, batch = rom(mu, check=False), torch.from_numpy(mu).float().to(device)
        gap = np.abs(rom.to(device)(batch, check=False).cpu().numpy() - expected).max() / np.abs(expected).max()
        cost = seconds_of(lambda rom=rom, batch=batch: rom(batch, check=False).sum().item()) / len(mu)
        error = metrics["errors"]["rom"]["relative"]
        rows.append([name, metrics["seconds"]["train"], 100 * error, gap, 1e6 * cost, error < limit and gap < 1e-4])
    show("gpu", ["", "train s", "relative %", "gap to CPU", "query µs", "passed"], rows)
    sys.exit(0 if all(row[-1] for row in rows) else 1)
