"""The HTML report of one or more runs. Nothing here imports JAX."""
