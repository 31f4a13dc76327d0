"""What a run gains, and why not more. Plain Python, with neither MPI nor TensorFlow."""
