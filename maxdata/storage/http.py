"""fsspec's HTTP client, made safe for byte ranges: it would take a whole file for the range that it asked for."""

import base64
import errno
from typing import Any, Self

import yarl
from fsspec.implementations.http import HTTPFileSystem

from maxdata.log import logger
from maxdata.storage import access

_SKIP_BYTES = 2**20


class RangeCheckingHttp(HTTPFileSystem):  # type: ignore[misc]
    _has_warned = False

    @classmethod
    def logging_in(cls, user: str, password: str) -> Self:
        return cls.authorized("Basic " + base64.b64encode(f"{user}:{password}".encode()).decode() if user else "")

    @classmethod
    def authorized(cls, authorization: str) -> Self:
        """aiohttp drops the header when it is redirected to another server."""
        headers = {"Accept-Encoding": "identity"}  # Offsets count the bytes as they are stored.
        if authorization:
            headers["Authorization"] = authorization
        return cls(headers=headers, client_kwargs={"auto_decompress": False, "trust_env": True})

    def _address(self, url: str) -> yarl.URL:
        query = access.current().secrets.get(f"{url}?")
        return yarl.URL(f"{yarl.URL(url)}?{query}", encoded=True) if query else yarl.URL(url)

    def _check(self, response: Any) -> None:
        response.raise_for_status()

    async def _send(self, address: yarl.URL, form: dict[str, str] | None = None, **headers: str) -> Any:
        session = await self.set_session()
        return await session.request(
            "POST" if form else "GET", address, data=form, headers=self.kwargs["headers"] | headers
        )

    async def _request(self, url: str, start: int, end: int | None) -> Any:
        return await self._send(self._address(url), Range=f"bytes={start}-{'' if end is None else end - 1}")

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """By GET, because a signed address is not valid for HEAD."""
        async with await self._request(url, 0, 1) as response:
            if response.status != 416:  # An empty file has no first byte.
                self._check(response)
            headers = response.headers
            whole = headers.get("Content-Length", "") if response.status == 200 else headers.get("Content-Range", "0")
        size = whole.rpartition("/")[2]
        if not size.isdecimal():
            raise OSError(errno.ENOTSUP, "the server does not tell its size", url)
        if response.content_type == "text/html" and ".htm" not in url.lower():
            raise OSError(errno.ENOTSUP, "it is a web page, not a file of data", url)
        stamp = headers.get("ETag") or headers.get("Last-Modified", "")
        return {"name": url, "type": "file", "size": int(size), "ETag": stamp}

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        start = start or 0
        async with await self._request(url, start, end) as response:
            self._check(response)
            if response.status == 206:
                return bytes(await response.read())
            if start > _SKIP_BYTES and not self._has_warned:
                self._has_warned = True
                logger.warning(f"{access.origin_of(url)} does not serve byte ranges, so large files are slow to read.")
            for skipped in range(0, start, _SKIP_BYTES):
                await response.content.readexactly(min(_SKIP_BYTES, start - skipped))
            return bytes(await (response.content.read() if end is None else response.content.readexactly(end - start)))
