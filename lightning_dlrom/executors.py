"""Where solver workers run."""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager

import loky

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


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed outright."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
