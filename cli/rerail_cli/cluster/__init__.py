"""The commands that work on a cluster."""
