"""The two ways into a run that has begun: from its checkpoints, or from the memory of a rank that has survived."""
