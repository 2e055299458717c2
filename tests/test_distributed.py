import socket
from pathlib import Path

import pytest
import torch

from lightning_dlrom import load
from lightning_dlrom.storage import map_leaves
from tests.helpers import SMALL_DARCY, command, finish, read_json, start

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def tensors(tree):
    found = []
    map_leaves(tree, torch.Tensor, found.append)
    return found


def test_two_ranks_match_one_process_with_the_same_global_batch():
    for process in [start(f"-m tests.ranks {ranks}", env=LOOPBACK) for ranks in (1, 2)]:
        finish(process)
    alone, first, second = (torch.load(path, weights_only=True) for path in ("1/rank0.pt", "2/rank0.pt", "2/rank1.pt"))
    assert len(alone) == 11
    for name, expected in alone.items():
        for key in ("held", "prediction"):
            torch.testing.assert_close(first[name][key], second[name][key], rtol=0, atol=0, msg=name)
        if name == "corrected":  # A kernel matrix amplifies round-off.
            assert first[name]["metrics"] == pytest.approx(expected["metrics"], rel=1e-3)
        elif name != "soap":  # So do its eigenbases.
            assert first[name]["metrics"] == pytest.approx(expected["metrics"], rel=1e-6), name
            for key in ("last", "held", "prediction"):
                torch.testing.assert_close(
                    tensors(first[name][key]), tensors(expected[key]), rtol=1e-8, atol=1e-10, msg=name
                )


def test_all_ranks_end_with_the_model_that_the_first_one_s_trials_chose():
    command("-m tests.ranks trials", env=LOOPBACK)
    for strategy in ("ddp", "fsdp"):
        first, second = (torch.load(f"{strategy}{rank}.pt", weights_only=True) for rank in (0, 1))
        assert torch.equal(first.pop("prediction"), second.pop("prediction"))
        assert first == second
        assert (first["choices"]["reduced_map"], first["steps"][0]) == ("operator", first["steps"][1])
        assert first["error"] < 0.7 * float(first["choices"]["trials"]["kernel"])


def one_set_of_files():
    (metrics,) = Path().rglob("metrics.json")
    assert len(list(Path().rglob("*.wandb"))) == len(list(Path().rglob("*.ckpt"))) == 1
    assert load(metrics.with_name("surrogate.pt")).latent_dim == 16
    return read_json(metrics)


@pytest.mark.parametrize(
    "options", ["--trainer.strategy ddp", "--trainer.strategy ddp_spawn", "--trainer.strategy fsdp --preset paper"]
)
def test_the_command_line_on_two_devices(options):
    command(f"-m recipes.darcy fit {SMALL_DARCY} --trainer.max_steps 120 --trainer.devices 2 {options}", env=LOOPBACK)
    assert one_set_of_files()["errors"]["rom"]["normalized"] < (0.5 if "paper" in options else 0.02)


def test_torchrun_as_two_nodes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = (
        "-m torch.distributed.run --nnodes 2 --nproc_per_node 1 --master_addr 127.0.0.1 --master_port "
        f"{port} --node_rank"
    )
    fit = (
        f"-m recipes.darcy fit {SMALL_DARCY} --trainer.max_time 00:00:00:02 --trainer.num_nodes 2 "
        "--trainer.strategy ddp"
    )
    for node in [start(f"{launch} {rank} {fit}", env=LOOPBACK) for rank in (0, 1)]:
        finish(node)
    assert one_set_of_files()["errors"]["rom"]["normalized"] < 0.05


def test_spawned_and_forked_ranks_hand_back_the_whole_result():
    strategies = ("ddp", "ddp_spawn", "ddp_notebook")
    for name in strategies:
        command(f"-m tests.spawned {name}", env=LOOPBACK)
    expected, *others = (torch.load(f"{name}.pt", weights_only=True) for name in strategies)
    assert expected["kernel"]
    torch.testing.assert_close(others, [expected] * 2, rtol=0, atol=0)
