"""`ddpkit --version`."""

from importlib import metadata

import pytest

from ddpkit.cli import main


def test_it_prints_the_installed_version(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--version"])
    assert ended.value.code == 0
    assert capsys.readouterr().out == f"ddpkit {metadata.version('ddpkit')}\n"
