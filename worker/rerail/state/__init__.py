"""Everything that a rank holds between two steps. `State.snapshot` and `State.restore` are the way out and in."""
