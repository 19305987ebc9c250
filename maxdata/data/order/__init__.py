"""The order of the rows."""
