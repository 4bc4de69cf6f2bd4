"""Switches that keep our dependencies from calling out. Set them before those are imported."""

import os


def keep_s3_clients_local() -> None:
    """Without credentials, S3 clients ask the cloud metadata address for some."""
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
