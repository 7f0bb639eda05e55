"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class Cursor:
    """The same on every rank. `Stages` moves it from one stage to another, and a `Stage` within its own."""

    stage: int = 0
    """The stages that the script has left behind."""
    epoch: int = 0
    """The epochs that the stage has left behind."""
    step: int = 0
    """The steps made, over all stages."""
