"""The `rerail` command."""
