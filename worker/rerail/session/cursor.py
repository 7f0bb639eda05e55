"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class Cursor:
    """The same on every rank. The `Stage` under way moves it, and `Run.attempt` takes a retried stage back."""

    stage: int = 0
    """The stages that the script has left behind."""
    epoch: int = 0
    """The epochs that the stage has left behind."""
    step: int = 0
    """The steps made, over all stages."""
