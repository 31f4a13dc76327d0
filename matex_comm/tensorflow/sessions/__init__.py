"""Divides what a TF 1 session runs."""
