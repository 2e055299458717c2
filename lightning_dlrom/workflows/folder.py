"""Who may write in a run folder: a new run, the same run that did not finish, or one with `--overwrite`."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_dlrom.callbacks.tracking import Identity, flattened
from lightning_dlrom.errors import DLROMError, InputError, StorageError
from lightning_dlrom.storage import Format, Protection, reading, write_json
from lightning_dlrom.storage.files import partial_name, partial_pattern
from lightning_dlrom.storage.inputs import RUN_LOCK
from lightning_dlrom.storage.locks import lock

# Version 2 adds "left": the results that an unfinished run had written when it stopped. "id" may be absent.
RUN = Format("run", 2)
MARKER, CONFIG, LOCK = "run.json", "config.yaml", RUN_LOCK

# W&B adds a folder for each run, and points these links at it.
_WANDB_LINKS = ("wandb/latest-run", "wandb/debug.log", "wandb/debug-internal.log")
_TRAINED = ("surrogate.pt", "metrics.json", "report.html", *_WANDB_LINKS)
# What each subcommand writes beside MARKER and CONFIG. `predict` and `export` check their one result as `--out`.
RESULTS = {
    "generate": ("metrics.json",),
    "advise": ("advice.json", "report.html", *_WANDB_LINKS),
    "fit": (*_TRAINED, "advice.json", "rounds.json", "checkpoints/last.ckpt"),
    "compare": (*_TRAINED, "checkpoints/*.ckpt", "methods/*.pt"),
    "study": ("study.json", "report.html", "checkpoints/*.ckpt", *_WANDB_LINKS),
    "validate": ("metrics.json", *_WANDB_LINKS),
    "test": ("metrics.json", *_WANDB_LINKS),
    "predict": _WANDB_LINKS,
    "uq": ("uq.json", "uq.npz", "metrics.json", "report.html"),
    "invert": ("invert.json", "posterior.npz", "metrics.json", "report.html"),
}
# These change where and how fast the work is done, but not its result.
_INCIDENTAL = (
    "run_dir",
    "wandb",
    "ckpt_path",
    "data.workers",
    "data.cache_dir",
    "data.adopt",
    "data.solve_timeout",
    "trainer.enable_progress_bar",
)


@contextmanager
def claimed(
    folder: Path, command: str, options: dict[str, Any], protection: Protection | None = None, wandb: bool = True
) -> Iterator[Identity]:
    """Hold a folder for a run, and mark it finished if the run returns.

    Args:
        folder: The run folder.
        command: The subcommand, a key of `RESULTS`.
        options: All its options. Without any, an unfinished run cannot be told to be the same, and is not resumed.
        protection: What the run reads, and whether it may overwrite.
        wandb: Whether W&B may write in the folder.

    Yields:
        The run's identity, which a resumed run keeps.
    """
    protection = protection or Protection()
    record = {**RUN.stamp, "command": command, "options": _essentials(options)}
    results = [name for name in RESULTS.get(command, ()) if wandb or name not in _WANDB_LINKS]
    with _locked(folder):
        resumed = _same_run(folder, record, protection.overwrite, options)
        earlier_id = (resumed or {}).get("id")
        record["id"] = earlier_id or uuid.uuid4().hex[:12]
        in_the_way = _in_the_way(folder, results, resumed)
        protection.check(in_the_way, "--run_dir")
        if resumed is not None:
            for partial in _present(folder, [partial_pattern(name) for name in (MARKER, CONFIG, *results)]):
                partial.unlink()
        had_wandb = (folder / "wandb").exists()
        # What is overwritten is only set aside, until the run has shown that its options are sound.
        set_aside = {path: path.rename(partial_name(path)) for path in in_the_way}
        write_json(folder / MARKER, {**record, "finished": False})
        try:
            yield Identity(record["id"], earlier_id is not None)
        except BaseException as stop:
            left = [path.relative_to(folder).as_posix() for path in _present(folder, results)]
            if isinstance(stop, DLROMError) and resumed is None and set(left) <= set(_WANDB_LINKS):
                _undo(folder, left, set_aside, had_wandb)
            else:
                with suppress(StorageError):
                    write_json(folder / MARKER, {**record, "finished": False, "left": left})
            raise
        finally:
            for path in set_aside.values():
                path.unlink(missing_ok=True)
        write_json(folder / MARKER, {**record, "finished": True})


def _essentials(options: dict[str, Any]) -> dict[str, str]:
    flat = {key: value for key, value in flattened(options).items() if not key.startswith(_INCIDENTAL)}
    return {key: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for key, value in flat.items()}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other processes out. Where no run comes about, no trace is left."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = lock(folder / LOCK, wait=False)
    except TimeoutError as error:
        raise InputError(f"Another process is running in {folder}. Choose another --run_dir.") from error
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}. Choose a writable --run_dir.") from error
    try:
        with held:
            try:
                yield
            finally:
                if not (folder / MARKER).exists():
                    (folder / LOCK).unlink(missing_ok=True)
    finally:
        if is_new:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()


def _same_run(folder: Path, record: dict[str, Any], overwrite: bool, options: dict[str, Any]) -> dict[str, Any] | None:
    """The record of this run, if the folder holds it unfinished. Another run is refused, unless to be overwritten."""
    marker = folder / MARKER
    try:
        earlier = json.loads(marker.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(earlier, dict) or earlier.get("format") != RUN.stamp["format"]:
        return None  # The user's own file, which is in the way like any other.
    RUN.check(earlier, marker)
    ours, theirs = record["options"], earlier["options"]
    # An option that the earlier run lacks came with a later release.
    differing = sorted(key for key in theirs if ours.get(key) != theirs[key])
    if not overwrite and earlier["command"] == record["command"] == "fit" and _grows(folder, options, differing):
        return {**earlier, "id": None}  # Its steps start again, so W&B gets a new run.
    if earlier["finished"] or earlier["command"] != record["command"] or not (ours and theirs):
        holds = f"{'a finished' if earlier['finished'] else 'an unfinished'} `{earlier['command']}` run"
    elif differing:
        holds = f"an unfinished run with other options ({', '.join(differing[:5])})"
    else:
        return earlier
    if overwrite:
        return None
    could_grow = earlier["command"] == record["command"] == "fit" and "data.n_snapshots" in theirs
    hint = " To improve that fit, give its options with a larger --data.n_snapshots." if could_grow else ""
    raise InputError(
        f"{folder} already holds {holds}, which is never overwritten unless you pass --overwrite. "
        f"Choose another --run_dir.{hint}"
    )


def _grows(folder: Path, options: dict[str, Any], differing: list[str]) -> bool:
    """Whether a fit differs from the folder's only in that it may take more solves."""
    if not differing or not set(differing) <= {"data.n_snapshots", "tolerance"} or options.get("ckpt_path"):
        return False
    with reading(folder / CONFIG, "It says how many snapshots that fit had. Choose another --run_dir."):
        earlier = yaml.safe_load((folder / CONFIG).read_text(encoding="utf-8"))["data"]["n_snapshots"]
    return bool(options["data"]["n_snapshots"] >= earlier)


def _in_the_way(folder: Path, results: list[str], resumed: dict[str, Any] | None) -> list[Path]:
    """The files that the run would replace, and did not write itself."""
    if resumed is None:
        return _present(folder, [MARKER, CONFIG, *results])
    if "left" not in resumed:  # It was killed, and had no time to list what it wrote.
        return []
    return [path for path in _present(folder, results) if path.relative_to(folder).as_posix() not in resumed["left"]]


def _present(folder: Path, patterns: list[str]) -> list[Path]:
    """The files that match, broken links included."""
    return sorted(
        path
        for pattern in map(Path, patterns)
        if (parent := folder / pattern.parent).is_dir()
        for path in parent.iterdir()
        if path.match(pattern.name)
    )


def _undo(folder: Path, left: list[str], set_aside: dict[Path, Path], had_wandb: bool) -> None:
    """A run that was refused before it made anything should not block the corrected one, nor cost any file."""
    for name in (MARKER, CONFIG, *left):
        (folder / name).unlink(missing_ok=True)
    if not had_wandb and left:
        shutil.rmtree(folder / "wandb", ignore_errors=True)
    for path, aside in set_aside.items():
        aside.replace(path)
