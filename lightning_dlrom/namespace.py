"""A clear error for those who mix Lightning's two namespaces."""

import sys
from typing import Any


class PytorchLightningOnly:
    """Refuses to be used by a `lightning.pytorch` Trainer, naming the remedy.

    That Trainer's first act is a failing `isinstance`, and its own error does not say why. A failing
    `isinstance` asks the object for its `__class__`, which is the one place where we can speak.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("lightning.pytorch."):
            raise TypeError(
                f"{type(self).__name__} is built on pytorch_lightning, which does not mix with lightning.pytorch. "
                "Write `from pytorch_lightning import Trainer`."
            )
        return type(self)
