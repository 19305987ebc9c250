"""What a process needs to know about the machine and its parent."""

import dataclasses
import functools
import json
import os
import threading
import time

_LAUNCH_VARIABLE = "MAXDATA_LAUNCH"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_with_parent(parent_pid: int) -> None:
    """Ends this process once its parent is gone. A parent that gets SIGKILL cannot see to that itself."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


@dataclasses.dataclass(frozen=True)
class Launch:
    """What `maxdata launch` tells each process that it starts."""

    launcher_pid: int
    coordinator: str
    host: int
    hosts: int
    devices_per_host: int

    def environment(self) -> dict[str, str]:
        return {_LAUNCH_VARIABLE: json.dumps(dataclasses.asdict(self))}


@functools.cache
def join_launcher() -> Launch | None:
    """If `maxdata launch` started this process: ties it to the launcher's life, and says where it stands."""
    if _LAUNCH_VARIABLE not in os.environ:
        return None
    launch = Launch(**json.loads(os.environ.pop(_LAUNCH_VARIABLE)))  # Children of a host are not hosts.
    exit_with_parent(launch.launcher_pid)
    return launch
