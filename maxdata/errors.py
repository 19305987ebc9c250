"""The errors that maxdata tells in a few lines, without a traceback."""

import errno
import sys


class MaxdataError(Exception):
    """A failure whose message says all there is to say."""

    exit_status = 1


class ConfigError(MaxdataError, ValueError):
    """A mistake in the settings."""

    exit_status = 2


class DataError(MaxdataError, ValueError):
    """A mistake in the files that a run reads or keeps."""

    exit_status = 2

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        if getattr(sys.exception(), "errno", None) == errno.EIO:  # An outage is no mistake, and a restart may cure it.
            self.exit_status = MaxdataError.exit_status


class Preempted(MaxdataError):
    """The job was asked to stop, and did so between two steps."""

    exit_status = 143
