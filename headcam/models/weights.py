"""Weights that the user names: a file, a folder, or a model on the Hugging Face hub."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from headcam import privacy
from headcam.schemas.errors import HeadcamError

Loaded = TypeVar("Loaded")


def located(name: str) -> str:
    """Workers on a cluster have another working directory."""
    path = Path(name).expanduser()
    return str(path.absolute()) if os.path.exists(path) else name


def identity(name: str) -> object:
    """Weights on disk count by their files, so that new ones are not taken for the old."""
    path = Path(name)
    with suppress(OSError):
        members = sorted(path.iterdir()) if path.is_dir() else [path]
        return [(file.name, file.stat().st_size, file.stat().st_mtime) for file in members] or name
    return name


def from_hub(load: Callable[[Any, str, dict[str, Any]], Loaded], name: str, cure: str) -> Loaded:
    """`load` gets the transformers module, the name, and the options for `from_pretrained`."""
    privacy.quiet_model_libraries()
    import transformers

    hub: Any = transformers
    hub.logging.set_verbosity_error()
    hub.logging.disable_progress_bar()
    try:
        with suppress(OSError):  # a model that is at hand needs no call to the hub
            return load(hub, name, {"local_files_only": True, "trust_remote_code": False})
        return load(hub, name, {"trust_remote_code": False})
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise HeadcamError(f"Cannot load {name}: {cause} {cure}") from error


def hub_file(repository: str, name: str, cure: str) -> Path:
    privacy.quiet_model_libraries()
    from huggingface_hub import hf_hub_download

    try:
        with suppress(OSError):
            return Path(hf_hub_download(repository, name, local_files_only=True))
        return Path(hf_hub_download(repository, name))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise HeadcamError(f"Cannot get {name} from {repository}: {cause} {cure}") from error
