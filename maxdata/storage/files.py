"""What is done alike to a local path and to a remote one."""

import contextlib
import errno
import os
import posixpath
import shutil
import stat
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from maxdata.errors import DataError
from maxdata.storage.access import is_url, origin_of
from maxdata.storage.clients import CONNECTIONS
from maxdata.storage.remote import Entry, RemoteFile, RemotePath

Location = Path | RemotePath

_ATTEMPTS = 20


class Readers(NamedTuple):
    """Who besides its owner may read a file, as far as the umask allows."""

    everybody: bool = True
    group: int | None = None


_ANYBODY = Readers()


def stamp_of(status: os.stat_result) -> str:
    """An edit can keep the size and put the time of modification back, but not that of the last change."""
    return f"{status.st_mtime_ns}-{status.st_ctime_ns}"


def locate(path: str) -> Location:
    return RemotePath(path.rstrip("/")) if is_url(path) else Path(path)


def join(folder: str, name: str) -> str:
    """`name` may lead upwards, or be absolute itself."""
    if is_url(name):
        return name
    if not is_url(folder) or os.path.isabs(name):
        return os.path.join(folder, name)
    origin = origin_of(folder)
    return origin + posixpath.normpath(f"{folder.removeprefix(origin).rstrip('/')}/{name}")


def describe(path: str) -> Entry:
    if is_url(path):
        return RemotePath(path).describe()
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is a folder, a pipe or a device, not a file that can be read again", path)
    return Entry(os.path.basename(path), status.st_size, stamp_of(status), status.st_mtime)


def open_file(path: str, size: int | None = None, stamp: str = "") -> BinaryIO:
    """For reading, with `seek`. A known `size` saves a remote file one request. A web server must keep to `stamp`."""
    if not is_url(path):
        return open(path, "rb")
    return cast(BinaryIO, RemoteFile(RemotePath(path), describe(path).size if size is None else size, stamp))


def list_tree(folder: Location) -> list[Entry]:
    """All files below, by relative name. A folder that is not there has none."""
    entries = []
    with contextlib.suppress(FileNotFoundError):
        if isinstance(folder, RemotePath):
            return folder.list_tree()
    for parent, _, names in os.walk(folder) if isinstance(folder, Path) else ():
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # Others may be at work there.
                found = describe(path)
                entries.append(Entry(os.path.relpath(path, str(folder)), found.size, found.stamp, found.modified))
    return sorted(entries, key=lambda entry: entry.name)


def remove_tree(folder: Location) -> None:
    if isinstance(folder, RemotePath):
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(lambda entry: (folder / entry.name).unlink(missing_ok=True), list_tree(folder)))
    elif folder.exists():
        shutil.rmtree(folder)


def copy_tree(origin: Location, target: Location) -> None:
    """For small files. Hidden ones, which are half written, are left out."""
    names = [entry.name for entry in list_tree(origin) if not os.path.basename(entry.name).startswith(".")]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(lambda name: publish(target / name, (origin / name).read_bytes()), names))


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    """Tells a failure to write as a mistake that names the place."""
    try:
        yield
    except OSError as error:
        remedy = "Make room there" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        raise DataError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            f"{remedy}, or point base_output_directory and data_cache_dir at writable folders."
        ) from None


def sync_tree(folder: Location) -> None:
    """After this, the folder and its contents outlast a crash of the machine. An upload does so by itself."""
    if isinstance(folder, Path):
        for path in [*folder.rglob("*"), folder, *folder.absolute().parents[:3]]:
            _sync(path)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Some mounts cannot sync a folder, and a parent may be closed to us.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


def publish(
    path: Location, content: bytes, durable: bool = True, overwrite: bool = True, readers: Readers = _ANYBODY
) -> None:
    """Writes atomically. Several processes may publish the same path at once."""
    with writing(path):
        if isinstance(path, RemotePath):
            return path.write_bytes(content)
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError, FileExistsError):  # Someone is deleting the folder.
                return _publish_once(path, content, durable, overwrite, readers)
        _publish_once(path, content, durable, overwrite, readers)


def _publish_once(path: Path, content: bytes, durable: bool, overwrite: bool, readers: Readers) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        mode = 0o666 if readers.everybody else 0o600 if readers.group is None else 0o640
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if readers.group is not None:
                _give_to_group(file.fileno(), readers.group)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not overwrite:
            with contextlib.suppress(OSError):  # It is there already, or this file system has no links.
                os.link(partial, path)
        if overwrite or not path.exists():
            partial.replace(path)
        if durable:
            _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _give_to_group(descriptor: int, group: int) -> None:
    try:
        os.fchown(descriptor, -1, group)
    except OSError:  # We are not in it, or this file system has no owners.
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o600)
