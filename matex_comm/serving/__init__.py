"""Served mode: rank 0 runs the script, and the other ranks do what it sends them."""
