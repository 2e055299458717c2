"""Puts a SLURM job back in the queue when `--signal=USR1@SECONDS` warns of its time limit, as Lightning does.

Lightning listens only while a Trainer runs, and saves a checkpoint in the middle of a step. This listens for a whole
run, solves included, and saves nothing: SLURM ends a requeued job with SIGTERM, at which every stage stops cleanly.
"""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def at_time_limit(act: Callable[[], None]) -> Iterator[None]:
    """In a SLURM job, call a function at SIGUSR1. Lightning then leaves that signal alone."""
    if "SLURM_JOB_ID" not in os.environ or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGUSR1, lambda number, frame: act())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def requeue() -> None:
    """Ask SLURM to run this job again. If it will not, the job goes on until its time limit."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # One task of an array has the id of the whole array as its own.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    log.warning("The time limit is near: requeueing job %s.", job)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Job %s may not be requeued (%s). If it is not, submit it again, and it will resume.", job, error)
