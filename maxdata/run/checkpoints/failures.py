"""Sorts the errors that come out of Orbax into damage, outages and mistakes."""

import re
from collections.abc import Iterator

import jax

from maxdata.errors import OUTAGE_ADVICE, OUTAGE_ERRNOS, DataError, MaxdataError, is_outage
from maxdata.storage.retries import is_passing

# How TensorStore, the system and JAX tell of failures that say nothing about a checkpoint's bytes.
_NOT_DAMAGE = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|RESOURCE_EXHAUSTED|INTERNAL"
    r"|(os_error_code=|OS error |Errno )\W*(?!2\b)\d|http_response_code=\W*(?!404|416)\d|curl_code"
)
# Those of them that are no mistake of the user's either.
_OUTAGE = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|Gloo|NCCL|Invalid Credentials"
    rf"|(os_error_code=|OS error |Errno )\W*({'|'.join(map(str, OUTAGE_ERRNOS))})\b"
    r"|http_response_code=\W*(408|429|5\d\d)"
)
_GCSFS_MODULES = ("gcsfs", "aiohttp", "google", "requests")  # Orbax uses gcsfs for all but the arrays.


def summary(error: BaseException) -> str:
    *_, first = _causes(error)
    return str(first).split(" [source locations")[0][:400] or type(first).__name__


def may_be_damage(error: BaseException) -> bool:
    return not any(map(_is_no_damage, _causes(error)))


def told(error: BaseException, what_failed: str, remedy: str) -> MaxdataError:
    """The error to raise. `remedy` is for a mistake."""
    if _is_outage(error):
        return MaxdataError(f"{what_failed}: {summary(error)}\n{OUTAGE_ADVICE}")
    return DataError(f"{what_failed}: {summary(error)}\n{remedy}")


def _is_outage(error: BaseException) -> bool:
    for cause in _causes(error):
        if isinstance(cause, Exception) and _is_of_gcsfs(cause):
            return is_passing(cause)
        if is_outage(cause) or isinstance(cause, TimeoutError) or _OUTAGE.search(str(cause)):
            return True
    return False


def _is_no_damage(error: BaseException) -> bool:
    if isinstance(error, OSError | MemoryError | jax.errors.JaxRuntimeError):
        return not isinstance(error, FileNotFoundError)
    return _is_of_gcsfs(error) or bool(_NOT_DAMAGE.search(str(error)))


def _is_of_gcsfs(error: BaseException) -> bool:
    return type(error).__module__.startswith(_GCSFS_MODULES)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
