"""The command with which an owner checks and times a GPU."""
