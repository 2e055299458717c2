"""Where solver workers run."""

import os
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

import loky

from lightning_dlrom.errors import InputError

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Workers(ABC):
    """A source of single-threaded worker processes.

    Attributes:
        count: How many tasks run at once.
    """

    count: int

    @abstractmethod
    def start(self) -> AbstractContextManager[Executor]:
        """Start the workers; leaving the context stops them."""


class LocalWorkers(Workers):
    """Fresh processes on this machine. They are never forked: Firedrake starts MPI.

    Args:
        count: By default, the cores that affinity and cgroup limits allow this process.
    """

    def __init__(self, count: int | None = None) -> None:
        self.count = count or loky.cpu_count()

    @contextmanager
    def start(self) -> Iterator[Executor]:
        pool = loky.ProcessPoolExecutor(self.count, initializer=_follow, initargs=(os.getpid(),), env=ONE_THREAD)
        try:
            yield pool
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
        pool.shutdown()


class MPIWorkers(Workers):
    """The other ranks of `mpiexec python -m mpi4py.futures -m your_recipe ...`, on any machines.

    They write their chunks themselves, so the cache must be on a shared file system.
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
    vars(MPI)["COMM_WORLD"] = MPI.COMM_SELF
    if find_spec("petsc4py") is not None:
        import petsc4py

        petsc4py.init([], comm=MPI.COMM_SELF)


def _forget_arguments() -> None:
    """PETSc would read the command line as its own options."""
    del sys.argv[1:]


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed outright."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _forget_arguments()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
