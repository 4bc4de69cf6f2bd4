"""Find clips in which an object goes out of view."""
