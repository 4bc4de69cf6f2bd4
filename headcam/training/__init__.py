"""Train models on shard sets: one loop, and one file for each method."""

import os

# Before torch loads. By default its idle threads spin for milliseconds, and with one core busy
# elsewhere a small model then trains many times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
