"""Where solver workers run."""

import os
import re
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

import loky

from lightning_dlrom.errors import InputError

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# loky would take a large factorisation for a leak, and restart the worker that holds it.
KEEP_MEMORY = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}

T = TypeVar("T")


class Slot:
    """The place of one worker in an executor that several share.

    Attributes:
        is_replaceable: Whether its worker may die or be stopped without harm to the others.
    """

    is_replaceable = False

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, task: Callable[..., T], *args: Any) -> Future[T]:
        """Queue a task."""
        return self._executor.submit(task, *args)

    def stop(self) -> None:
        """End the worker at once, if it is replaceable. The next task starts a new one."""


class _OwnProcess(Slot):
    """A worker with an executor to itself, since the death of one process breaks all of an executor."""

    is_replaceable = True

    def __init__(self) -> None:
        self._executor = _local_executor(1)

    def submit(self, task: Callable[..., T], *args: Any) -> Future[T]:
        try:
            return super().submit(task, *args)
        except BrokenExecutor as death:  # It has just died in an earlier task, whose future tells of that too.
            future: Future[T] = Future()
            future.set_exception(death)
            return future

    def stop(self) -> None:
        self.close(at_once=True)
        self._executor = _local_executor(1)

    def close(self, at_once: bool) -> None:
        self._executor.shutdown(kill_workers=at_once)  # type: ignore[call-arg]


def cause_of_death(death: BrokenExecutor) -> str:
    """The signal, such as "SIGSEGV", or the exit status that ended a local worker. loky tells it only in words."""
    found = re.search(r"\{(\w+)\((-?\d+)\)\}", str(death))
    if found is None:
        return "an unknown status"
    return found[1] if found[1].startswith("SIG") else f"exit status {found[2]}"


class Workers(ABC):
    """A source of single-threaded worker processes.

    Attributes:
        count: How many tasks run at once.
    """

    count: int

    @abstractmethod
    def start(self) -> AbstractContextManager[Executor]:
        """Start the workers; leaving the context stops them."""

    @contextmanager
    def slots(self) -> Iterator[list[Slot]]:
        """As `start`, with a slot for each worker."""
        with self.start() as executor:
            yield [Slot(executor) for _ in range(self.count)]


class LocalWorkers(Workers):
    """Fresh processes on this machine. They are never forked: Firedrake starts MPI.

    Args:
        count: By default, the cores that affinity and cgroup limits allow this process.
    """

    def __init__(self, count: int | None = None) -> None:
        self.count = count or loky.cpu_count()

    @contextmanager
    def start(self) -> Iterator[Executor]:
        pool = _local_executor(self.count)
        try:
            yield pool
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
        pool.shutdown()

    @contextmanager
    def slots(self) -> Iterator[list[Slot]]:
        processes, has_failed = [_OwnProcess() for _ in range(self.count)], True
        try:
            yield list(processes)
            has_failed = False
        finally:
            with ThreadPoolExecutor(self.count) as threads:  # Each process takes a moment to end.
                list(threads.map(lambda process: process.close(at_once=has_failed), processes))


def _local_executor(count: int) -> Any:
    return loky.ProcessPoolExecutor(count, initializer=_follow, initargs=(os.getpid(),), env=ONE_THREAD | KEEP_MEMORY)


class MPIWorkers(Workers):
    """The other ranks of `mpiexec python -m mpi4py.futures -m your_recipe ...`, on any machines.

    They write their chunks themselves, so the cache must be on a shared file system. MPI cannot replace a rank, so
    a solve that crashes its process ends the whole job, and one that hangs in compiled code holds it up.
    """

    @property
    def count(self) -> int:  # type: ignore[override]
        if find_spec("mpi4py") is not None:
            from mpi4py import MPI

            if MPI.COMM_WORLD.size > 1:
                return int(MPI.COMM_WORLD.size - 1)
        raise InputError(
            "MPIWorkers needs mpi4py and 2 ranks or more: mpiexec -n 4 python -m mpi4py.futures -m RECIPE ..."
        )

    @contextmanager
    def start(self) -> Iterator[Executor]:
        self.count  # noqa: B018 (raises unless the ranks are there)
        from mpi4py.futures import MPIPoolExecutor

        with MPIPoolExecutor(initializer=_work_alone, main=False) as pool:
            yield pool


def _work_alone() -> None:
    """Make an MPI rank a world of its own. Importing Firedrake is collective, and rank 0 never does it."""
    from mpi4py import MPI

    _forget_arguments()
    _ignore_time_limit()
    vars(MPI)["COMM_WORLD"] = MPI.COMM_SELF
    if find_spec("petsc4py") is not None:
        import petsc4py

        petsc4py.init([], comm=MPI.COMM_SELF)


def _forget_arguments() -> None:
    """PETSc would read the command line as its own options."""
    del sys.argv[1:]


def _ignore_time_limit() -> None:
    """SLURM's warning may reach every process of a job. It is for the main one, and would end a worker as a crash."""
    if "SLURM_JOB_ID" in os.environ:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed outright."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _ignore_time_limit()
    _forget_arguments()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
