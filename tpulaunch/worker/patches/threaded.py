"""Libraries that change the whole process, under the feet of the rank in its other thread."""

from __future__ import annotations

import sys
import threading
from typing import Any

from tpulaunch.worker import environ
from tpulaunch.worker.patches.wrapping import Stock, around


def serialise_variables(_: Any) -> None:
    environ.serialise()


def fork_in_turn(os: Any) -> None:
    """Each rank forks its loader's workers, and filelock refuses a fork during another."""
    lock = threading.Lock()

    @around(os, "fork")
    def fork(stock: Stock) -> Any:
        with lock:
            return stock()


def clear_environment_for_one_thread(utils: Any) -> None:
    """accelerate empties os.environ to learn a plugin's defaults."""
    home = sys.modules[utils.clear_environment.__module__]
    vars(home)["clear_environment"] = utils.clear_environment = environ.hider()


def load_models_in_turn(modeling: Any) -> None:
    """from_pretrained swaps torch's initialisers while it runs."""
    lock = threading.RLock()

    @around(modeling.PreTrainedModel, "from_pretrained")
    def load(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with lock:
            return stock(*args, **kwargs)
