"""`maxdata check`: what a run would read and cost, and what would stop or spoil it."""
