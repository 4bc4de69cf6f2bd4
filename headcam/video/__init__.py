"""Probe videos, pick their frames, decode them and make pictures of them."""
