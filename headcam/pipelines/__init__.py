"""The stages, and the jobs that chain them."""
