"""Records, settings, errors and format versions, shared by every other package."""
