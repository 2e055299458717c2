"""The real `wandb sweep` and `wandb agent`, against a stand-in server on loopback."""

import json
import os
import re
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from lightning_dlrom import load
from recipes.darcy import Darcy
from tests.helpers import ROOT, cli, command, finish, read_json, start, wandb_records, wandb_values
from tests.test_generation import COUNTING, solved_once


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests += 1
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name, data = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1], {}
        project = {"id": "1", "name": "p", "entity": {"id": "1", "name": "e"}}
        if name == "UpsertSweep":
            server.config = request["variables"]["config"]
            data = {"upsertSweep": {"sweep": {"name": "s1", "project": project}, "configValidationWarnings": []}}
        elif name == "SweepWithRuns":
            data = {
                "project": {
                    "sweep": {
                        "id": "1",
                        "name": "s1",
                        "state": "RUNNING",
                        "config": server.config,
                        "runs": {"edges": []},
                    }
                }
            }
        elif name == "CreateAgent":
            data = {"createAgent": {"agent": {"id": f"agent{server.requests}"}}}
        elif name == "Heartbeat":
            agent, commands = request["variables"]["id"], []
            with server.lock:
                if agent not in server.served:
                    server.served.add(agent)
                    values = {key: {"value": value} for key, value in server.trials.pop().items()}
                    commands = [{"type": "run", "run_id": f"run{agent}", "program": "", "args": values}]
            data = {"agentHeartbeat": {"agent": {"id": agent}, "commands": json.dumps(commands)}}
        elif "viewer" in request["query"]:
            data = {"viewer": {"id": "1", "entity": "e", "username": "e", "flags": "{}", "teams": {"edges": []}}}
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.served, server.lock = 0, set(), threading.Lock()
        server.env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_two_agents_share_one_cache_and_carry_every_kind_of_value(server):
    Path("counting.py").write_text(COUNTING)
    sweep = (ROOT / "recipes/sweeps/latent_dim.yaml").read_text()
    Path("sweep.yaml").write_text(sweep.replace("-m, recipes.darcy, fit", "-m, counting, fit"))
    shared = {
        "data.n_snapshots": 200,
        "data.workers": 1,
        "data.cache_dir": "cache",
        "trainer.max_steps": 20,
        "model.lr": None,
    }
    paper = {"model.architecture.class_path": "lightning_dlrom.models.paper.PaperNetworks"}
    paper |= {
        f"model.architecture.init_args.{key}": x for key, x in {"decoder": [7, 5], "grids": [], "supports": []}.items()
    }
    server.trials = [
        {**shared, "model.latent_dim": 1},
        {**shared, **paper, "model.latent_dim": 2, "model.loss.relative_rom": False},
    ]
    env = {**server.env, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env["PATH"] = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ["PATH"]]
    )  # As in an active environment.
    command("-m wandb sweep --entity e --project p sweep.yaml", env=env)
    for agent in [start("-m wandb agent --count 1 e/p/s1", env=env) for _ in range(2)]:
        output = finish(agent)

    folders = sorted(Path("runs").glob("*/metrics.json"), key=lambda path: read_json(path)["latent_dim"])
    assert [read_json(path)["latent_dim"] for path in folders] == [1, 2], output.stderr + output.stdout
    assert solved_once(200, repeats=8)
    for n, path in enumerate(folders, 1):
        history = wandb_values(wandb_records(path.parent), "history")
        assert history[yaml.safe_load(sweep)["metric"]["name"]] == read_json(path)["validation"]["normalized"]
        assert history["latent_dim"] == n
        assert history["tails/output"] > 0

    model = yaml.safe_load((folders[1].parent / "config.yaml").read_text())["model"]
    assert (model["lr"], model["loss"]["relative_rom"]) == (None, False)
    assert [
        layer.out_features
        for layer in load(folders[1].parent / "surrogate.pt").network
        if hasattr(layer, "out_features")
    ] == [2, 7, 5, 12]


def test_the_training_sweep_names_real_options(capsys):
    parameters = yaml.safe_load((ROOT / "recipes/sweeps/training.yaml").read_text())["parameters"]
    Path("trial.json").write_text(
        json.dumps({key: x["values"][0] if "values" in x else x["max"] for key, x in parameters.items()})
    )
    cli(
        "fit --run_dir run --config trial.json --problem.cells 4 --data.n_snapshots 30 "
        "--data.backend embedded --trainer.max_steps 2",
        Darcy,
        "darcy",
    )
    model = yaml.safe_load(Path("run/config.yaml").read_text())["model"]
    assert (model["architecture"]["init_args"]["width"], model["loss"]["latent"], model["lr"]) == (48, 10, 0.02)


FIT = "counting.py fit --run_dir run --data.n_snapshots 30 --data.workers 1 --trainer.max_steps 5"


def test_an_offline_run_opens_no_connection(server):
    Path("counting.py").write_text(COUNTING)
    # Whatever W&B would send, to its server or to any other host, would arrive here.
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), server.env["WANDB_BASE_URL"])
    connections, server.verify_request = [], lambda *request: connections.append(request)
    command(FIT, env={**server.env, **proxies, "NO_PROXY": "", "no_proxy": ""})
    assert not connections
    assert list(Path("run/wandb").glob("offline-run-*"))


@pytest.mark.parametrize("key", [{"WANDB_API_KEY": "0" * 40}, {}], ids=["unreachable", "no key"])
def test_online_without_a_server_finishes_and_can_be_synced(key):
    Path("counting.py").write_text(COUNTING)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = command(
            f"{FIT} --wandb online", env={"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", **key}
        )
    assert "wandb sync run/wandb/offline-run-*" in done.stderr
    assert Path("run/wandb/latest-run").resolve().name.startswith("offline-run")
    assert (
        wandb_values(wandb_records("run"), "history")["test/rom/mean"]
        == read_json("run/metrics.json")["errors"]["rom"]["mean"]
    )
