"""Who may read what is made of some files: nobody who could not read the files."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from maxdata.storage import Readers, is_url


def readers_of(paths: Iterable[str], copy: str) -> Readers:
    """Folders above both a file and the `copy` shield them alike, so those do not count."""
    shared, groups = Path(os.path.realpath(copy)).parents, set[int | None]()
    files = {path if is_url(path) else os.path.realpath(path) for path in paths}
    folders = {folder for file in files if not is_url(file) for folder in Path(file).parents if folder not in shared}
    for places, for_all, for_group in ((files, stat.S_IROTH, stat.S_IRGRP), (folders, stat.S_IXOTH, stat.S_IXGRP)):
        for place in map(str, places):
            if is_url(place):  # A store does not tell who has a key to it.
                groups.add(os.getegid())
            elif not (status := os.stat(place)).st_mode & for_all:
                groups.add(status.st_gid if status.st_mode & for_group else None)
    return Readers(not groups, groups.pop() if len(groups) == 1 else None)
