"""What is measured of each stored frame."""

from typing import NamedTuple

DARK = 18
BLANK = 5
BLURRED = 0.15  # about a Gaussian blur of 1.2 pixels
BINS = 16
BIN_WIDTHS = {"brightness": 256 / BINS, "sharpness": 0.05}


class Quality(NamedTuple):
    brightness: int
    """The mean grey level, up to 255."""
    contrast: int
    """Their standard deviation."""
    sharpness: float
    repeats: bool
    """It shows nothing that the frames just before it did not."""
