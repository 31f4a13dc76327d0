"""Eager code has no graph. There we divide only calls of the layers that Keras ships."""
