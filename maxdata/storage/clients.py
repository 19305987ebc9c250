"""The fsspec client of each store. Their own retries are turned down, so that `remote.py` alone sets the bound."""

import functools
import os
import urllib.parse
from typing import Any

from maxdata.storage import access

CONNECTIONS = 64


def client_for(url: str) -> Any:
    settings = access.current()
    origin = access.origin_of(url)
    return _client(url.partition("://")[0], settings.timeout_seconds, settings.hub_token, settings.secrets.get(origin))


@functools.cache
def _client(scheme: str, timeout: float, hub_token: str, login: str | None) -> Any:
    user, _, password = map(urllib.parse.unquote, (login or "").partition(":"))
    if scheme == "s3":
        return _s3(timeout, user, password)
    if scheme == "gs":
        return _gcs(timeout)
    if scheme == "hf":
        from maxdata.storage.hub import Hub

        return Hub.with_token(hub_token)
    from maxdata.storage.http import RangeCheckingHttp

    return RangeCheckingHttp.logging_in(user, password)


def _s3(timeout: float, key: str, secret: str) -> Any:
    import botocore.session
    import s3fs

    client = s3fs.S3FileSystem(
        # Without any credentials, public buckets can still be read.
        **({"key": key, "secret": secret} if key else {"anon": botocore.session.Session().get_credentials() is None}),
        use_listings_cache=False,
        config_kwargs={
            "read_timeout": timeout,
            "connect_timeout": timeout,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": CONNECTIONS,
        },
    )
    client.retries = 1
    return client


def _gcs(timeout: float) -> Any:
    is_emulated = "STORAGE_EMULATOR_HOST" in os.environ
    if is_emulated:  # Otherwise gcsfs asks Google what kind of bucket it is.
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    import gcsfs

    return gcsfs.GCSFileSystem(
        **({"token": "anon"} if is_emulated else {}), use_listings_cache=False, requests_timeout=timeout
    )
