"""Sums gradients over the ranks in buckets, where no partitioner has written that in."""
