"""Errors that name a cause and a remedy. The command line prints them without a traceback."""


class DLROMError(Exception):
    """Something that the user can put right."""


class InputError(DLROMError, ValueError):
    """An option, array or file that cannot be used as given."""


class StorageError(DLROMError):
    """A stored file that cannot be read or written."""


class SolverError(DLROMError, RuntimeError):
    """A solver that is missing or has failed."""


class TrainingError(DLROMError, RuntimeError):
    """A training that left nothing usable."""


class Interrupted(BaseException):
    """A signal asked the run to stop. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal
