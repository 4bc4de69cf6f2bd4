"""Label clips in Label Studio, and curate the usable set."""
