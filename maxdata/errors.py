"""The errors that maxdata tells in a few lines, without a traceback."""


class MaxdataError(Exception):
    """A failure whose message says all there is to say."""

    exit_status = 1


class ConfigError(MaxdataError, ValueError):
    """A mistake in the settings."""

    exit_status = 2


class DataError(MaxdataError, ValueError):
    """A mistake in the files that a run reads or keeps."""

    exit_status = 2


class Preempted(MaxdataError):
    """The job was asked to stop, and did so between two steps."""

    exit_status = 143
