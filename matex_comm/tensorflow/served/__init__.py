"""Both ends of a graph that the workers serve, and their copies of its variables."""
