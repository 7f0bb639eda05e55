"""Going on after the loss of a rank, with the other ranks' processes and without a checkpoint."""
