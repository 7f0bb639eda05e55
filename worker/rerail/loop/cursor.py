"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class Cursor:
    """The same on every rank. The stage under way moves `stage` and `epoch`, and the lockstep driver `step`."""

    stage: int = 0
    """The stages that the script has left behind."""
    epoch: int = 0
    """The epochs that the stage has left behind."""
    step: int = 0
    """The steps made, over all stages."""
