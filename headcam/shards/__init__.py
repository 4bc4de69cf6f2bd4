"""Write, check and read shard sets."""
