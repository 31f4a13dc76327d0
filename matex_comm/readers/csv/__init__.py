"""Delimited text: a label and numbers on each line."""

from matex_comm.readers.csv.index import open_sources

__all__ = ["open_sources"]
