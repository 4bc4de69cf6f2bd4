"""Errors meant for the user. Each message names the file, the cause and the cure."""


class HeadcamError(Exception):
    """The work cannot go on. The command line prints the message and exits with 1."""


class UsageError(HeadcamError):
    """The call itself is wrong. The command line exits with 2."""


def missing_extra(package: str, extra: str) -> HeadcamError:
    return HeadcamError(
        f"This needs {package}, which is not installed. "
        f"In the headcam folder, run: pip install '.[{extra}]'"
    )
