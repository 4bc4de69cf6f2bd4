"""Find the few videos that are stored the other way up from the rest of their collection."""
