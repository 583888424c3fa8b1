"""Keeps file names, keys and completions from acting on a terminal."""

import re

# Controls other than tab and newline, what reorders text or breaks lines, and half characters.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text with such characters spelled out, in the notation that JSON reads back."""
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text))


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
