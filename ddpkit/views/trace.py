"""A snapshot of a world. It stands under many cells, so it is short, and it holds no verdict."""

from ddpkit.trace import Trace
from ddpkit.views.grid import lay_out
from ddpkit.views.markup import output
from ddpkit.views.status import stand, stand_html


def text(trace: Trace) -> str:
    return "\n\n".join(filter(None, ["\n".join(stand(trace)), lay_out(trace).text()]))


def html(trace: Trace) -> str:
    return output(stand_html(trace), lay_out(trace).html())
