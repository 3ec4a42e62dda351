"""A dashboard without a browser."""

import html
import json
import re

from tests.helpers import eventually


class Screen:
    """Reads what the kernel draws, and sends what the script would."""

    def __init__(self, world):
        self._dashboard = world.dashboard()
        self.fields = {"kind": "delay", "seconds": "30", "rank": "0", "expression": ""}

    @property
    def html(self):
        return self._dashboard._top + self._dashboard._page

    @property
    def text(self):
        return html.unescape(re.sub(r"(?s)<style>.*?</style>|<.*?>", "", self.html))

    def shows(self, words):
        eventually(lambda: words in self.text)

    def click(self, label, index=0):
        button = rf'<button[^>]* data-send="([^"]*)"[^>]*>{re.escape(label)}</button>'
        message = eventually(lambda: re.findall(button, self.html))[index]
        self._dashboard._handle_custom_msg(self.fields | json.loads(html.unescape(message)), [])

    def has_called(self, call):
        """Wait for a click's call to return. It is made on a thread, and may overtake a wait()."""
        eventually(lambda: f'<div class="dk-note">{call}</div>' in self.html)

    def compare(self, expression):
        self.fields["expression"] = expression
        self.click("Variables")
