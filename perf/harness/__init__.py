"""What the benchmarks share: contenders, their jobs and links, and the sizes of the models."""
