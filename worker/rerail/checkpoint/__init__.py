"""Snapshots in storage: when to take one, writing and committing it, choosing one to resume from, and reading it."""
