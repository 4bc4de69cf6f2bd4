"""Remove recordings, or stretches of them, from a whole workspace."""
