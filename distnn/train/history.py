"""What a fit reports."""

from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]


@dataclass
class History:
    """The course of a run.

    `epochs` has a record for each epoch so far, those of earlier fits and of a checkpoint included. `restarts` counts
    how often this fit was relaunched, and `restart_causes` says why. `replicas` is what to pass to repeat the run.
    """

    epochs: list[Record] = field(default_factory=list)
    restart_causes: list[str] = field(default_factory=list)
    replicas: int = 1

    @property
    def restarts(self) -> int:
        return len(self.restart_causes)
