"""Writes the divided graph that a plan describes."""
