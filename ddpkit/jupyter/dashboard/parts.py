"""The few kinds of widget that the dashboard is made of. Their look is in dashboard.css."""

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from ddpkit.errors import DdpkitError, describe_bug
from ddpkit.views.markup import classes, panel, tag


def html(look: str = "") -> Any:
    return with_classes(widgets.HTML(layout=_layout(), style=_style(widgets.HTML)), look)


def button(label: str, tooltip: str, on_click: Callable[[], None], look: str = "") -> Any:
    made = widgets.Button(
        description=label, tooltip=tooltip, layout=_layout(), style=_style(widgets.Button)
    )
    made.on_click(lambda _: on_click())
    return with_classes(made, look)


def box(look: str, *children: Any) -> Any:
    return with_classes(widgets.Box(children, layout=_layout()), look)


def with_classes(widget: Any, look: str) -> Any:
    # add_class and remove_class would send a message each, and show the state in between.
    widget._dom_classes = classes(look)
    return widget


def show(widget: Any, *content: str) -> None:
    widget.value = str(panel(*content)) if any(content) else ""


def problem(error: Exception, call: str = "") -> Markup:
    """An error, for the page. The user's code never runs here, so an unexpected one is a bug."""
    why = str(error)
    if not isinstance(error, DdpkitError):
        why = describe_bug("in the dashboard", "".join(traceback.format_exception(error)))
    headline, _, details = why.partition("\n")
    words = f"✗ {call}: {headline}" if call else f"✗ {headline}"
    alert = tag("div", words, look="chip failed", role="alert")
    return alert + tag("pre", details) if details else alert


# Each widget would otherwise bring a layout and a style of its own, which are widgets too.
@cache
def _layout() -> Any:
    return widgets.Layout()


@cache
def _style(kind: Any) -> Any:
    return kind.style.klass()
