"""A built benchmark: its items, its files, and the marking of answers."""
