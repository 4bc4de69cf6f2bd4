"""Find the recordings of a dataset, with what its names and metadata say about them."""
