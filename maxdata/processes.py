"""What a process needs to know about the machine and its parent."""

import os
import threading
import time


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_with_parent(parent_pid: int) -> None:
    """Ends this process once its parent is gone. A parent that gets SIGKILL cannot see to that itself."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
