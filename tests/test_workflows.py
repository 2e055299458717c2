import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning.loggers import CSVLogger
from scipy.ndimage import gaussian_filter1d

from lightning_dlrom import DLROM, ArrayDataModule, EigenvalueTails, load
from lightning_dlrom.assessment.advice import advise
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.report import Section, Table, write_report
from lightning_dlrom.spaces import Space
from recipes.burgers import Burgers
from recipes.darcy import Darcy
from recipes.inclusion import Inclusion
from tests.helpers import bumps, cli, darcy_cli, read_json, trained, wandb_records, wandb_values


def test_fit_leaves_its_files_and_a_clean_terminal(fitted):
    folder, printed = fitted
    metrics = read_json(folder / "metrics.json")
    assert [metrics[f"n_{split}"] for split in ("train", "val", "calibration", "test")] == [320, 20, 20, 40]
    assert (metrics["latent_dim"], metrics["backend"]) == (8, "embedded")
    assert metrics["errors"]["rom"]["relative"] < 0.8 * metrics["errors"]["pod"]["relative"]
    assert torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 400
    assert all(word in printed for word in ("Solver: embedded", "Training", "relative", "run/surrogate.pt"))
    assert not re.search("warn|error:|wandb:", printed, re.IGNORECASE)
    assert [path.name for path in folder.parent.iterdir()] == ["run"]
    page = (folder / "report.html").read_text()
    assert page.count("data:image/png;base64,") == 6  # Samples, spread, bound, solves, training and tails.
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_the_offline_run_holds_the_tails_and_errors(fitted, darcy):
    records, outputs = wandb_records(fitted[0]), darcy.load().outputs
    history, metrics = wandb_values(records, "history"), read_json(fitted[0] / "metrics.json")
    weighted = outputs.take(outputs.splits["train"]) @ np.linalg.cholesky(outputs.space.gram.toarray())
    tails = np.sqrt(np.cumsum(np.linalg.svd(weighted, compute_uv=False)[::-1] ** 2)[::-1][1:] / 320)
    assert history["tails/output"] == pytest.approx(tails[7], rel=1e-6)
    assert history["tails/output_slope"] == pytest.approx(np.polyfit(np.log(np.arange(1, 7)), np.log(tails[:6]), 1)[0])
    assert all(history[f"test/{name}/mean"] == errors["mean"] for name, errors in metrics["errors"].items())
    assert wandb_values(records, "config")["model.latent_dim"] == 8
    media = fitted[0] / "wandb/latest-run/files/media"
    table = read_json(next(media.glob("table/tails/table_*.json")))
    assert [row[2] for row in table["data"][:20]] == pytest.approx(tails[:20], rel=1e-6)
    assert table["data"][7][-1] == metrics["errors"]["rom"]["mean"]
    assert list(media.glob("table/tails/chart_*.json"))
    assert len(list(media.rglob("*.png"))) == 2


def test_the_callback_works_with_other_loggers_or_none(darcy):
    callback = EigenvalueTails()
    trained(DLROM(4), darcy, 5, callbacks=[callback])
    assert callback.summary.tails.input_slope == pytest.approx(-1.2, abs=0.1)
    trained(DLROM(4), darcy, 5, callbacks=[EigenvalueTails()], logger=CSVLogger("logs", version=0))
    assert "tails/output_slope" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()


def test_checkpoints_give_the_fit_s_results_with_no_other_option(fitted, darcy):
    checkpoint, metrics = fitted[0] / "checkpoints/last.ckpt", read_json(fitted[0] / "metrics.json")
    for subcommand in ("test", "validate", "predict"):
        cli(f"{subcommand} --ckpt_path {checkpoint} --run_dir {subcommand} --data.workers 1", Darcy, "darcy")
    assert read_json("test/metrics.json")["errors"]["rom"] == pytest.approx(metrics["errors"]["rom"], rel=1e-5)
    assert read_json("validate/metrics.json")["errors"]["rom"]["relative"] == pytest.approx(
        metrics["validation"]["relative"], rel=1e-3
    )
    mu = next(darcy.load().inputs.blocks("test"))
    assert np.load("predict/predictions.npy") == pytest.approx(
        load(fitted[0] / "surrogate.pt")(mu, check=False), abs=1e-5
    )


def test_the_saved_config_repeats_the_run_and_no_run_is_overwritten(fitted, capsys):
    shutil.copytree(fitted[0], "old", symlinks=True)
    cli("fit --config old/config.yaml --run_dir new", Darcy, "darcy")
    assert read_json("new/metrics.json")["errors"]["rom"] == pytest.approx(
        read_json("old/metrics.json")["errors"]["rom"], rel=1e-6
    )
    before = Path("old/surrogate.pt").read_bytes()
    with pytest.raises(SystemExit):
        cli("fit --config old/config.yaml --run_dir old", Darcy, "darcy")
    assert "never overwritten" in capsys.readouterr().err
    assert Path("old/surrogate.pt").read_bytes() == before


def test_options_win_over_presets_and_presets_over_defaults(capsys):
    Path("outer.yaml").write_text("fit: {data: {seed: 4}}")
    with pytest.raises(SystemExit):
        cli(
            "--config outer.yaml fit --trainer.max_epochs 7 --preset rough --preset paper --print_config",
            Darcy,
            "darcy",
        )
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["trainer"]["max_epochs"], config["model"]["latent_dim"], config["data"]["seed"]) == (7, 16, 4)
    assert config["problem"]["kernel"]["class_path"].endswith("Exponential")
    assert config["model"]["loss"]["latent"] == 1 / 16
    with pytest.raises(SystemExit):
        cli("fit --preset papre", Darcy, "darcy")
    assert "fno, paper, rough" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("problem", "options", "limit"),
    # Each limit is about a third above what 60 steps reach, and well below the untrained model's error.
    [
        (Burgers, "", 0.25),
        (Burgers, "--preset paper", 0.52),
        (Burgers, "--preset paper --model.loss.two_stage 0.5", 0.85),  # φ gets only 30 steps; it starts at 0.92
        (Burgers, "--preset paper --model.loss.autoencoder 0", 0.6),
        (Darcy, "--preset paper --preset rough --problem.cells 10", 0.63),
        (Darcy, "--preset fno --problem.cells 10 --model.latent_dim auto", 0.12),
        (Inclusion, "--problem.cells 20 --data.backend embedded", 0.18),
    ],
)
def test_recipes_and_presets_train(problem, options, limit):
    arguments = f"fit --run_dir run --data.n_snapshots 80 --data.workers 1 --trainer.max_steps 60 {options}"
    cli(arguments + " --data.backend embedded" * (problem is Darcy), problem, problem.__name__.lower())
    errors = read_json("run/metrics.json")["errors"]
    assert all(value is not None for figures in errors.values() for value in figures.values())
    assert errors["rom"]["normalized"] < limit


@pytest.mark.parametrize(
    "options",
    [
        "--trainer.fast_dev_run true",
        "--trainer.max_epochs 0",
        "--trainer.max_epochs 2 --trainer.limit_val_batches 0 --trainer.limit_train_batches 1",
        "--trainer.max_epochs 4 --trainer.check_val_every_n_epoch 2 --trainer.num_sanity_val_steps 1",
        "--trainer.max_epochs 2 --trainer.val_check_interval 0.5 --trainer.enable_checkpointing false",
        "--trainer.max_steps 6 --trainer.accumulate_grad_batches 2 --trainer.gradient_clip_val 1",
        "--trainer.max_steps 6 --trainer.callbacks+=ModelCheckpoint --trainer.callbacks+=TQDMProgressBar",
        "--trainer.max_steps 6 --trainer.logger CSVLogger --trainer.logger.save_dir logs",
        "--trainer.max_steps 6 --model.architecture.width 8 --model.optimizer torch.optim.AdamW",
    ],
)
def test_lightning_s_options_work(options):
    np.savez("a.npz", *bumps())
    cli(f"fit --run_dir run --data.inputs a.npz:arr_0 --data.outputs a.npz:arr_1 --data.batch_size 16 {options}")
    assert read_json("run/metrics.json")["errors"]["rom"]["normalized"] < 0.5


def test_advice_matches_a_known_spectrum():
    rng, sizes = np.random.default_rng(0), 0.5 ** np.arange(30)
    rows = (rng.normal(size=(4000, 30)) * sizes) @ np.linalg.qr(rng.normal(size=(50, 30)))[0].T
    snapshots = ArrayDataModule(rows, rows, spaces=[Space.grid(50)] * 2).load()
    # The tail at n is 2⁻ⁿ of the whole.
    for tolerance, n in ((0.1, 4), (0.01, 7), (0.0015, 10)):
        advice = advise(snapshots, tolerance, solve=lambda mu: mu)
        assert (advice.latent_dim, advice.guaranteed) == (n, True)
        assert advice.measured_bound[n] == pytest.approx(0.5**n, rel=0.2)
    assert advice.tails.output[:8] == pytest.approx(sizes[1:9] * (4 / 3 / 50) ** 0.5, rel=0.05)
    assert (advice.input_sup_tail[:20] >= advice.tails.input[:20]).all()


def test_advice_is_not_flattered_by_a_small_set():
    noise = np.random.default_rng(0).normal(size=(30, 500))
    advice = ArrayDataModule(noise, noise).advise(0.05)
    assert not advice.supported
    assert "More snapshots would help" in advice.notes[0]


def test_finitely_many_parameters_give_n_equal_p():
    advice = ArrayDataModule(*bumps()).advise(0.001)
    assert (advice.latent_dim, advice.bound, advice.guaranteed) == (3, "parameter count", False)
    assert any("nonlinear decoder is worth it" in note for note in advice.notes)


def test_the_advised_autoencoder_meets_the_tolerance(darcy):
    darcy_cli("advise", "--tolerance 0.02 --run_dir run")
    advice = read_json("run/advice.json")
    model = trained(DLROM(advice["latent_dim"]), darcy, 100)
    assert 0.004 < measure(darcy.load(), "test", model.approximations())["autoencoder"]["normalized"] <= 1.25 * 0.02
    assert advice["measured_bound"]


def test_study_trains_nested_autoencoders():
    darcy_cli("study", "--run_dir run --latent_dims [1,2,4] --widths [16,32] --trainer.max_steps 40")
    result = read_json("run/study.json")
    pod = np.array([errors["relative"] for errors in result["pod"]["errors"]])
    assert [series["width"] for series in result["autoencoders"]] == [16, 32]
    for series in result["autoencoders"]:
        assert (np.array([errors["relative"] for errors in series["errors"]]) < 1.05 * pod).all()
        assert series["slope"] < -0.5


def test_compare_keeps_the_best_on_validation():
    np.savez("a.npz", *bumps())
    cli("compare --run_dir run --data.inputs a.npz:arr_0 --data.outputs a.npz:arr_1 --trainer.max_steps 30")
    metrics = read_json("run/metrics.json")
    ranking = metrics["ranking"]
    assert {row["method"] for row in ranking} == {"DL-ROM", "POD-NN", "POD-GPR"}
    assert min(ranking, key=lambda row: row["validation"]["mean"])["method"] == load("run/surrogate.pt").info["method"]
    assert metrics["errors"]["rom"] == ranking[0]["test"]


def test_compare_ranks_the_dl_rom_first_where_the_map_is_local():
    mu = gaussian_filter1d(np.random.default_rng(0).normal(size=(160, 48)), 2)
    np.savez("a.npz", mu, np.sin(8 * mu))
    cli("compare --run_dir run --data.inputs a.npz:arr_0 --data.outputs a.npz:arr_1 --trainer.max_steps 300")
    metrics = read_json("run/metrics.json")
    best, second, _ = metrics["ranking"]
    assert (best["method"], metrics["choices"]["reduced_map"]["value"]) == ("DL-ROM", "operator")
    assert best["test"]["mean"] < 0.5 * second["test"]["mean"]


def test_users_text_stays_text(tmp_path):
    hostile = "<script>alert(1)</script>"
    write_report(tmp_path / "page.html", hostile, [Section(hostile, [hostile, Table([hostile], [[hostile]])])])
    assert "<script>" not in (tmp_path / "page.html").read_text()
