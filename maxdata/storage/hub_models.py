"""A model's files from the Hugging Face hub, through its usual cache on this host."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path


def fetch_model_files(name: str, patterns: Sequence[str], token: str, are_large: bool = False) -> Path:
    """A folder, named by its commit, with those files of `name` or `name@revision` that match. Raises OSError.

    Without a connection, it holds what was fetched earlier.
    """
    from huggingface_hub import snapshot_download, utils

    repository, _, revision = name.partition("@")
    is_quiet = not (are_large and sys.stderr.isatty()) and not utils.are_progress_bars_disabled()
    try:
        with utils.disable_progress_bars() if is_quiet else contextlib.nullcontext():
            options = {"revision": revision or None, "token": token or None}
            return Path(snapshot_download(repository, allow_patterns=list(patterns), **options))  # type: ignore
    except Exception as error:  # The hub's client and its HTTP library each have errors of their own.
        if fetched_earlier := getattr(error, "snapshot_path", None):
            return Path(fetched_earlier)
        raise OSError(" ".join(str(error).split())[:300] or type(error).__name__) from None
