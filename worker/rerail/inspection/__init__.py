"""Reading checkpoints from outside a run."""
