"""Per-rank mode: every rank runs the script, as a plain MPI program."""
