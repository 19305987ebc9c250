"""Quotes words for bash."""

import os
import shlex


def quoted(*words: str) -> str:
    """As one line of ASCII: sbatch refuses a script with CR LF in it, even inside quotes."""
    return " ".join(shlex.quote(word) if word.isascii() and word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    pieces = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(pieces)}'"
