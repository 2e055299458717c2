"""Who may write in a run folder: a new run, or the same run that did not finish."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_dlrom.callbacks.tracking import flattened
from lightning_dlrom.errors import DLROMError, InputError, StorageError
from lightning_dlrom.storage import Format, reading, write_json

RUN = Format("run", 1)
RESULTS = (
    "config.yaml",
    "metrics.json",
    "surrogate.pt",
    "report.html",
    "checkpoints",
    "advice.json",
    "study.json",
    "uq.json",
    "invert.json",
)
# These change where and how fast the work is done, but not its result.
_INCIDENTAL = ("run_dir", "wandb", "ckpt_path", "data.workers", "data.cache_dir", "trainer.enable_progress_bar")


def _essentials(options: dict[str, Any]) -> dict[str, str]:
    flat = {key: value for key, value in flattened(options).items() if not key.startswith(_INCIDENTAL)}
    return {key: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for key, value in flat.items()}


@contextmanager
def claimed(folder: Path, command: str, options: dict[str, Any]) -> Iterator[None]:
    """Hold a folder for a run, and mark it finished if the run returns.

    Without options there is no telling whether an unfinished run is the same, so it is not resumed.
    """
    record, marker, made = (
        {**RUN.stamp, "command": command, "options": _essentials(options)},
        folder / "run.json",
        not folder.exists(),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another process is running in {folder}. Choose another --run_dir.") from error
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}. Choose a writable --run_dir.") from error
    with lock:
        resumed = _check(folder, marker, record)
        for partial in folder.rglob(".partial-*"):
            partial.unlink()
        write_json(marker, {**record, "finished": False})
        try:
            yield
        except DLROMError:
            # A run that was refused before it made anything should not block the corrected one.
            if not resumed and not any((folder / name).exists() for name in RESULTS[1:]):
                for name in ("run.json", "config.yaml", ".lock"):
                    (folder / name).unlink(missing_ok=True)
                if made:
                    with suppress(OSError):
                        folder.rmdir()
            raise
        write_json(marker, {**record, "finished": True})


def _check(folder: Path, marker: Path, record: dict[str, Any]) -> bool:
    """Whether the folder holds this run, unfinished. Raises if it holds another."""
    if marker.exists():
        with reading(marker, "Choose another --run_dir."):
            earlier = json.loads(marker.read_text(encoding="utf-8"))
        RUN.check(earlier, marker)
        ours, theirs = record["options"], earlier["options"]
        # An option that the earlier run lacks came with a later release.
        differing = sorted(key for key in theirs if ours.get(key) != theirs[key])
        if earlier["finished"] or earlier["command"] != record["command"] or not (ours and theirs):
            holds = f"{'a finished' if earlier['finished'] else 'an unfinished'} `{earlier['command']}` run"
        elif differing:
            holds = f"an unfinished run with other options ({', '.join(differing[:5])})"
        else:
            return True
    elif present := [name for name in RESULTS if (folder / name).exists()]:
        holds = present[0]
    else:
        return False
    raise InputError(f"{folder} already holds {holds}, which is never overwritten. Choose another --run_dir.")
