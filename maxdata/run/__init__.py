"""The run folder: its lock, its history, its checkpoints, and how a launch goes on from them."""
