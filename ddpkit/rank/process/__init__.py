"""The life of a rank's process: its start, its commands, and the user's code in it."""
