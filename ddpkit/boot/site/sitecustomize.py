"""Python runs this at start-up in every process of a job whose PYTHONPATH has this folder.

That Python may be of any version, and need not have ddpkit. So the package above is loaded by its
path, under a name of its own.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _boot() -> None:
    import importlib.util

    path = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    spec = importlib.util.spec_from_file_location("_ddpkit_boot", path)
    if spec and spec.loader and spec.name not in sys.modules:
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        package.start()


def _hand_over() -> None:
    """Run the sitecustomize that this one hides, and leave that in its place."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    del sys.modules[__name__]
    __import__(__name__)  # if there is none, Python's start-up expects this very error


try:
    _boot()
except Exception as error:
    sys.stderr.write("ddpkit cannot watch this process. The job goes on. " + repr(error) + "\n")
_hand_over()
