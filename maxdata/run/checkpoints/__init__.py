"""Checkpoints. Only `restoring` and `saving` import Orbax, which is slow to import."""
