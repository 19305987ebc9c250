"""Terminal output: progress on standard output, notices and errors on standard error."""

import errno
import io
import logging
import os
import re
import sys

from maxdata.credentials import without_secrets
from maxdata.errors import Preempted

logger = logging.getLogger("maxdata")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PREFIXES = {logging.WARNING: "notice: ", logging.ERROR: "error: "}
_may_go_unread = False  # Not an Event: signal handlers set it, and must take no lock.


def printable(text: str) -> str:
    """Spells out control characters, so that a file name or a record cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _as_one_message(text: str, level: int) -> str:
    """A newline in a name must not start what looks like another message, so a notice's further lines are indented."""
    text = re.sub(r"\n(?=\s*(error:|notice:|\[host ))", r"\\n", printable(text))
    return re.sub(r"\n(?=\S)", "\n  ", text) if level >= logging.WARNING else text


class _PrintableRecord(logging.LogRecord):
    """Libraries log the run's paths too."""

    def getMessage(self) -> str:
        return super().getMessage() if self.name == logger.name else _as_one_message(super().getMessage(), self.levelno)


class _Terminal(logging.Handler):
    def __init__(self, host: int, stdout_is_data: bool) -> None:
        super().__init__()
        self._host_prefix = f"[host {host}] " if host else ""
        self._stdout_is_data = stdout_is_data

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up on each call, because the progress bar swaps the streams.
        stream = sys.stderr if self._stdout_is_data or record.levelno >= logging.WARNING else sys.stdout
        message = _as_one_message(without_secrets(record.getMessage()), record.levelno)
        try:
            stream.write(f"{self._host_prefix}{_PREFIXES.get(record.levelno, '')}{message}\n")
            stream.flush()
        except OSError as error:
            # A terminal that was closed gives EIO, and may do so before its SIGHUP arrives.
            if error.errno != errno.EIO and not _may_go_unread:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def go_on_unread() -> None:
    """The signal that stops a run also ends a `tee` that reads its log, and the run has still to save."""
    global _may_go_unread
    _may_go_unread = True


def log_to_terminal(host: int = 0, stdout_is_data: bool = False) -> None:
    """Host 0 speaks for the job; the others print only their errors."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale cannot spell.
    logging.setLogRecordFactory(_PrintableRecord)
    logger.handlers = [_Terminal(host, stdout_is_data)]
    logger.propagate = False
    logger.setLevel(logging.ERROR if host else logging.INFO)


def report_failure(message: str, exit_status: int) -> None:
    """Being preempted is no fault, so one host's notice is enough."""
    logger.log(logging.WARNING if exit_status == Preempted.exit_status else logging.ERROR, message)
