"""The shipped notebooks: what they hold, and how they run in a real kernel."""

import re
import shutil

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from ddpkit.cli.lab import INDEX
from ddpkit.diagnosis import lessons as lesson_names
from ddpkit.lessons.checking import EXERCISES
from tests.course.notebooks import PATHS, cells, fenced, lesson_of
from tests.helpers import eventually, is_gone
from tools.refresh_notebooks import NOTEBOOKS, ROOT, machine_paths, refresh

every_notebook = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)

# Patterns in what a run prints, on which the notebook's prose relies.
SHOWN = {
    "01": [r"\[0-3\] the ranks add up to 6", "rank 2 called barrier where", r"\[2, 2, 1, 2\]"],
    "02": [r"\[0\] loss 301", "DDP constructor", "buffer broadcast", "gradient bucket 1"],
    "03": ["the call +barrier", r"Timeout\(ms\) +1800000 +1800000", "Simulated", "evaluated epoch"],
    "04": [
        "NumelIn +268291 +268291",
        r"Timeout\(ms\) +600000 +600000",
        "queued behind it +7 +7",
        "rank 0 +» running +nothing queued",
    ],
    "05": ["SeqNum +106 +106", "the call +barrier", r"ranks 1-7 .* 1:model"],
    "06": [
        "Rank +2 +2",
        "the call +all_reduce, SyncBatchNorm backward",
        r"concatenated +runs +runs\s+returned +runs +skipped\s+dropped +skipped +skipped\s+"
        "not called +skipped +skipped",
    ],
    "07": ["Rank +1 +1", "the call +all_reduce, SyncBatchNorm backward", "rank 3 +» running"],
    "08": ["rank 1: waiting in all_reduce"],
    "09": [r"\[0, 0, 0, 0\]\s+syncing batches \[1, 1, 1, 2\]\s+syncing batches \[2, 2, 2, 3\]"],
    "10": ["rank 0: paused before DDP's buffer broadcast"],
    "11": [r"tensor\(\[1065353217\]", "different-shapes", r"all_reduce\(one\) +<- rank 0"],
    "12": ["waiting in new_group", "rank 3: waiting in send to rank 0"],
    "13": ["rank 0 did not show up"],
    "14": ["collective-mismatch", r"\[0-3\] finished", "False", r"Passed \d+ run"],
    "15": ["Name a rank and a kind"],
}


def printed(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


@pytest.mark.parametrize("path", PATHS[1:], ids=lambda path: path.stem)
def test_run_all_then_each_cell_again(path):
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=150, resources={"metadata": {"path": NOTEBOOKS}})
    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
        shown = printed(notebook)
        kernel = psutil.Process(client.km.provisioner.pid)
        fork_servers = kernel.children()
        eventually(lambda: not any(server.children() for server in fork_servers))

        for index, cell in enumerate(notebook.cells):
            # The tour's hang holds its ranks until a cancel, and says so if it is rerun.
            for _ in range(1 if cell.id == "hang" else 2):
                client.execute_cell(cell, index)
        started = [process.pid for process in kernel.children(recursive=True)]

    assert [pattern for pattern in SHOWN[path.name[:2]] if not re.search(pattern, shown)] == []
    checks = sum("lessons.check(" in source for source in cells(path).values())
    assert shown.count("✗ Not yet") == checks
    assert "Traceback" not in shown
    eventually(lambda: all(map(is_gone, started)))


@every_notebook
def test_stored_outputs_are_whole_and_name_no_machine(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]

    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert machine_paths(notebook) == []
    assert not re.search(r"(?<![\w.])/(home|Users|root|tmp|var|opt|usr)/", printed(notebook))
    assert "widget-view" not in path.read_text(encoding="utf-8")


@every_notebook
def test_links_lead_to_files(path):
    links = re.findall(r"\]\((?!http)([^)#]+)\)", "\n".join(cells(path).values()))
    assert links
    assert [link for link in links if not (NOTEBOOKS / link).exists()] == []


def test_the_index_and_the_help_texts_name_real_notebooks():
    index = "\n".join(cells(NOTEBOOKS / INDEX).values())
    assert [path.name for path in PATHS if f"({path.name})" not in index] == [INDEX]

    named = [text for name, text in vars(lesson_names).items() if name.isupper()]
    assert set(named) <= {f"Lesson: {path.stem}." for path in PATHS}


@pytest.mark.parametrize("log", sorted(NOTEBOOKS.glob("logs/*.log")), ids=lambda log: log.name)
def test_each_log_is_quoted_truly_and_credited(log):
    openings = [next(iter(cells(path).values())) for path in PATHS]
    [opening] = [text for text in openings if f"logs/{log.name}" in text]
    [excerpt] = fenced(opening, "log")
    whole = " ".join(log.read_text(encoding="utf-8").split())
    pieces = [piece.strip() for piece in re.split("[…\n]", excerpt)]
    assert [piece for piece in pieces if piece not in whole] == []

    credits = (NOTEBOOKS / "logs" / "README.md").read_text(encoding="utf-8")
    assert re.search(rf"{log.name} \| (\S+)", credits)[1] in opening


@pytest.mark.parametrize("exercise", EXERCISES)
def test_each_exercise_has_a_prediction_and_three_hints(exercise):
    lesson = lesson_of(exercise)
    assert lesson[f"{exercise}-hints"].count("<details>") == 3
    assert "lessons.verdict(world, suspect)" in "\n".join(lesson.values())
    assert "hide_verdict=True" in lesson["spawn"]


def write_notebook(path, source):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
    return path


def test_refresh_shortens_the_checkouts_paths_and_drops_bare_widgets(tmp_path):
    source = f"import ipywidgets\nprint('{ROOT}/ddpkit/cli')\nipywidgets.Button()"
    path = write_notebook(tmp_path / "a.ipynb", source)
    refresh(path)
    assert printed(nbformat.read(path, as_version=4)) == "ddpkit/cli\n"


def test_refresh_refuses_to_store_any_other_path(tmp_path):
    path = write_notebook(tmp_path / "a.ipynb", "import pathlib; print(pathlib.Path.home() / 'x')")
    before = shutil.copy(path, tmp_path / "before")
    with pytest.raises(SystemExit, match="its outputs name"):
        refresh(path)
    assert path.read_bytes() == before.read_bytes()
