"""Run the notebooks and store their outputs: python tools/refresh_notebooks.py [NOTEBOOK ...]"""

import argparse
import json
import sys
import sysconfig
import tempfile
import time
import uuid
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from traitlets.config import Config

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = ROOT / "notebooks"

_WIDGET = "application/vnd.jupyter.widget-view+json"
_SHORTENED = [NOTEBOOKS, Path(sysconfig.get_path("purelib")), ROOT]  # the longest first


def over_unix_sockets() -> Config:
    """A TCP port that Jupyter has picked can be taken by a rank before the kernel binds it."""
    prefix = Path(tempfile.gettempdir(), f"kernel-{uuid.uuid4().hex}")
    return Config(KernelManager={"transport": "ipc", "ip": str(prefix)})


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    if not any(cell.cell_type == "code" for cell in notebook.cells):
        return
    NotebookClient(
        notebook,
        config=over_unix_sockets(),
        timeout=300,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        extra_arguments=["--log-level=ERROR"],
        resources={"metadata": {"path": path.parent}},
    ).execute()
    notebook.metadata.language_info = {"name": "python"}  # the rest differs between machines
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = _without_paths(_without_widgets(cell.outputs))
    if leaks := machine_paths(notebook):
        sys.exit(f"{path.name} was left as it is, because its outputs name {', '.join(leaks)}.")
    nbformat.write(notebook, path)


def machine_paths(notebook: NotebookNode) -> list[str]:
    """The folders of this machine that the notebook's outputs name, pictures aside."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    texts = [output.get("text", "") for output in outputs]
    texts += [
        str(value)
        for output in outputs
        for kind, value in output.get("data", {}).items()
        if kind.startswith("text/")
    ]
    folders = {ROOT, sys.prefix, sys.base_prefix, Path.home(), tempfile.gettempdir()}
    return sorted(str(f) for f in folders if any(f"{f}/" in text for text in texts))


def _without_widgets(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """A stored widget has no kernel behind it, so only its static form is kept, if it has one."""
    kept = []
    for output in outputs:
        data = output.get("data", {})
        if data.pop(_WIDGET, None) is None or "text/html" in data:
            kept.append(output)
    return kept


def _without_paths(outputs: list[NotebookNode]) -> list[NotebookNode]:
    text = json.dumps(outputs)
    for folder in _SHORTENED:
        text = text.replace(json.dumps(f"{folder}/")[1:-1], "")
    return [nbformat.from_dict(output) for output in json.loads(text)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the notebooks and store their outputs.")
    parser.add_argument("paths", nargs="*", type=Path, metavar="NOTEBOOK", help="default: all")
    for path in parser.parse_args().paths or sorted(NOTEBOOKS.glob("*.ipynb")):
        start = time.monotonic()
        refresh(path)
        print(f"{time.monotonic() - start:5.1f} s  {path.name}", flush=True)


if __name__ == "__main__":
    main()
