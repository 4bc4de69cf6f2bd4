"""Train models on shard sets: one loop, and one file for each method."""
