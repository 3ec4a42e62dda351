"""Makes text from a job safe to show, in a terminal and on a page.

A value, an exception, a file's name or a log may hold characters that clear the screen, set the
window's title or reverse the order in which a line is read.
"""

import re

# C0 less the tab and the newline, DEL and C1, Unicode's line breaks, its bidirectional overrides
# and isolates, and the surrogates that stand for a file name's undecodable bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLING = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def escaped(text: str) -> str:
    """The text with each control character spelt as Python would. A second pass changes nothing."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def escaped_name(name: str) -> str:
    """Likewise for what must stay on one line."""
    return escaped(name).replace("\n", r"\n")


def unstyled(output: str) -> str:
    """A program's output without the colours and cursor moves that it meant for a terminal."""
    return _STYLING.sub("", output)
