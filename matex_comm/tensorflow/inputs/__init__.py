"""Input pipelines and loaders whose work the ranks share."""
