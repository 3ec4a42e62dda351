import os
import subprocess

import matplotlib.font_manager  # noqa: F401  on a new machine, it runs fc-list to fill its cache
import pytest


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a unit test starts no process: move this one to tests/integration")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(os, "fork", refuse)
