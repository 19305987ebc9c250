"""How this process reaches stores. Credentials are taken out of addresses on entry and kept only here."""

import dataclasses
import re
from collections.abc import Mapping

SCHEMES = ("gs", "s3", "https", "http", "hf")


@dataclasses.dataclass(frozen=True)
class Access:
    timeout_seconds: float = 60.0
    attempts: int = 8
    hub_token: str = dataclasses.field(default="", repr=False)
    # `user:password` by `scheme://host`, and the query by the address before it.
    secrets: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False, hash=False)


_current = Access()


def configure(access: Access) -> None:
    """Secrets add up, since a program may hold several configs."""
    global _current
    secrets = {**_current.secrets, **access.secrets}
    _current = dataclasses.replace(access, hub_token=access.hub_token or _current.hub_token, secrets=secrets)


def current() -> Access:
    return _current


def is_url(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", path) is not None


def origin_of(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])
