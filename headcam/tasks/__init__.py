"""The baby benchmark: build its three tasks, run models on them, and score the answers."""

from headcam.schemas.errors import require_extra

require_extra("tasks")
