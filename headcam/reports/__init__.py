"""Pages for looking at a workspace."""
