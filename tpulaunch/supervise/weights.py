"""Compare the checksums that the ranks send of their initial weights."""

from __future__ import annotations

from collections import Counter

from tpulaunch.model.events import WeightsBuilt


class InitialWeights:
    def __init__(self) -> None:
        self._built = Counter[tuple[int, str]]()  # By process and class.
        self._first: dict[tuple[str, int], dict[str, int]] = {}

    def compare(self, event: WeightsBuilt) -> str | None:
        """A warning, if this model differs from its twin in another rank."""
        own, builder = event.checksums, (event.pid, event.model)
        self._built[builder] += 1
        first = self._first.setdefault((event.model, self._built[builder]), own)
        if name := next((name for name in own if first.get(name, own[name]) != own[name]), None):
            return (
                f"warning: the ranks start from different weights ({name}, for one). On a TPU "
                "nothing makes them equal, so each would train a different model. Call "
                "accelerate.utils.set_seed(0), alike on every rank, before building it."
            )
        return None
