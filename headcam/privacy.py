"""Switches that keep our dependencies from calling out. Set them before those are imported."""

import os
import secrets
import site
from pathlib import Path


def keep_s3_clients_local() -> None:
    """Without credentials, S3 clients ask the cloud metadata address for some."""
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def quiet_ray() -> dict[str, str]:
    """For every process that imports Ray."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # a head reports "disabled" once
    }


def own_ray(home: Path, token: str | None = None, one_machine: bool = True) -> dict[str, str]:
    """For the processes of a Ray that we start. `home` is an empty, private folder."""
    # A head asks the cloud metadata addresses who hosts it, unless its home has this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return quiet_ray() | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # packages from `pip install --user`
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token or secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if one_machine else "1",  # 0 binds to loopback
    }
