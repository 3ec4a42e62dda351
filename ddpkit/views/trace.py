"""A snapshot of a world."""

from html import escape

from ddpkit.trace import Trace
from ddpkit.views.status import stand


def text(trace: Trace) -> str:
    return "\n".join(stand(trace))


def html(trace: Trace) -> str:
    return f"<pre>{escape(text(trace))}</pre>"
