"""The process that runs the user's script, and the standby that it is forked from."""
