"""Where the script runs a finished graph, the ranks run its divided form instead."""
