"""Errors meant for the user. Each message names the file, the cause and the cure."""

from importlib.util import find_spec


class HeadcamError(Exception):
    """The work cannot go on. The command line prints the message and exits with 1."""


class UsageError(HeadcamError):
    """The call itself is wrong. The command line exits with 2."""


def require_extra(package: str, extra: str) -> None:
    if not find_spec(package):
        raise HeadcamError(
            f"This needs {package}, which is not installed. "
            f"In the headcam folder, run: pip install '.[{extra}]'"
        )


def require_training() -> None:
    for package in ("torch", "timm", "numba", "tensorboard", "diffusers", "lpips"):
        require_extra(package, "train")


def require_evaluation() -> None:
    for package in (
        "transformers",
        "diffusers",
        "matplotlib",
        "sklearn",
        "pycocotools",
        "torch_fidelity",
    ):
        require_extra(package, "eval")
