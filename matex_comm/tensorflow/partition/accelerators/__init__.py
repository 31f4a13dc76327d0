"""Fits a divided graph to XLA and to GPUs."""
