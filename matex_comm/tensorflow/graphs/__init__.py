"""Graphs as plain Python objects: read from TensorFlow, changed, and written back."""
