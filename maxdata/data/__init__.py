"""From files to rows, with NumPy and Grain. docs/data.md follows a token through these modules."""
