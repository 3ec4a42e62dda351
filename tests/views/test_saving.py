import json
import math
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

import ddpkit
from ddpkit.explaining import read
from ddpkit.trace import file
from tests.views.programs import HOSTILE, LATE

SAVED = Path(__file__).with_name("format-1.json")
LOGS = Path(__file__).parents[2] / "notebooks" / "logs"


def test_a_loaded_trace_has_the_same_views_and_verdict(spawn, tmp_path):
    world = spawn(4, fast_forward=True)
    world.run(LATE)
    world.save(tmp_path / "hang.json")
    loaded = ddpkit.load(tmp_path / "hang.json")

    assert loaded.diagnose().findings[0].kind == "slow-rank"
    assert loaded.diagnose().to_dict() == world.diagnose().to_dict()
    for view in "snapshot", "queues", "stacks", "timeline", "watchdog_log", "dashboard":
        assert repr(getattr(loaded, view)()) == repr(getattr(world, view)())


def test_a_trace_survives_the_file_unchanged(world, tmp_path):
    world.inject("hang", 1)
    world.run("dist.barrier()  # é", wait=False)
    trace = world.wait()
    assert trace.ranks[1].wakes_in == math.inf
    file.write(trace, tmp_path / "trace.json")
    assert file.read(tmp_path / "trace.json") == trace
    assert "Infinity" not in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("log", sorted(LOGS.glob("*.log")), ids=lambda log: log.stem)
def test_a_logs_evidence_survives_too(log, tmp_path):
    trace = read([log])
    file.write(trace, tmp_path / "trace.json")
    loaded = ddpkit.load(tmp_path / "trace.json")
    assert loaded.snapshot() == trace
    assert repr(loaded.diagnose()) == repr(ddpkit.explain(log))
    assert "Watchdog caught" in loaded.watchdog_log()
    loaded.save(tmp_path / "report.html")
    with pytest.raises(ddpkit.StateError, match="does not say how the ranks spent their time"):
        loaded.timeline()


def test_format_1_opens_with_every_view_and_no_torch(tmp_path):
    script = f"""
import sys
sys.modules["torch"] = None
import ddpkit
saved = ddpkit.load({str(SAVED)!r})
saved.save({str(tmp_path / "report.html")!r})
saved.dashboard()
print(saved.diagnose().findings[0].headline)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("rank 0 was still working when the 600 s timeout"), done.stderr


def edited(change):
    document = json.loads(SAVED.read_text())
    change(document)
    return json.dumps(document).encode()


def rank_1(document):
    return document["trace"]["ranks"][1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: SAVED.read_bytes()[:5], "cut short"),
        (lambda: SAVED.read_bytes()[:-100], "cut short"),
        (lambda: b'{"traceEvents": []}', "not a trace file"),
        (lambda: b'{"ddpkit": "schedule", "format": 1}', "not a trace file"),
        (lambda: b"\x80\x02}q\x00.", "not a trace file"),
        (lambda: b"[" * 100_000, "not a trace file"),
        (lambda: (LOGS / "rank0-save.log").read_bytes(), r"use ddpkit\.explain"),
        (lambda: edited(lambda d: d.update(format=2)), "newer ddpkit wrote it, in format 2"),
        (lambda: edited(lambda d: d.pop("format")), "no valid format number"),
        (lambda: edited(lambda d: rank_1(d).update(state="lost")), "ranks.1.state is 'lost'"),
        (lambda: edited(lambda d: rank_1(d).update(pid="7")), "ranks.1.pid is '7', not of type"),
        (lambda: edited(lambda d: rank_1(d).pop("rank")), "ranks.1 has no 'rank'"),
        (lambda: edited(lambda d: rank_1(d).pop("collectives")), "lacks the call that rank 1"),
        (lambda: edited(lambda d: d["trace"]["ranks"].reverse()), "every rank in order"),
        (lambda: edited(lambda d: d["trace"].update(groups={})), "unknown rank or group"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(content, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(content())
    with pytest.raises(ddpkit.ReadError, match=f"bad.json: .*{message}"):
        ddpkit.load(tmp_path / "bad.json")


def test_a_field_from_a_later_release_of_the_same_format_is_ignored():
    assert file.parse(edited(lambda d: rank_1(d).update(colour="red"))) == file.read(SAVED)


def test_bad_paths_are_refused(tmp_path):
    saved = ddpkit.load(SAVED)
    with pytest.raises(ddpkit.ReadError, match="No such file"):
        ddpkit.load(tmp_path / "absent.json")
    with pytest.raises(ddpkit.UsageError, match=r"Cannot write .*No such file"):
        saved.save(tmp_path / "absent" / "trace.json")
    with pytest.raises(ddpkit.UsageError, match="not a regular file"):
        saved.save(tmp_path)
    with pytest.raises(ddpkit.UsageError, match="A path is text"):
        saved.save(3)


def test_an_interrupted_save_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "trace.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ddpkit.load(SAVED).save(tmp_path / "trace.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_file_and_users_text_stays_text(world, tmp_path):
    world.run(
        f"text = {HOSTILE!r}; print(text)\n"
        "group = dist.new_group(group_desc=text)\n"
        "if rank == 0: raise ValueError(text)\n"
        f"dist.barrier(group)  # {HOSTILE}"
    )
    world.save(tmp_path / "report.html")
    report = Page((tmp_path / "report.html").read_text())
    for part in "rank-failed", "Queues", "Stacks", "Simulated", f"[0-3] {HOSTILE}", "Traceback":
        assert part in report.text
    assert "script" not in report.tags
    assert [link[:22] for link in report.links] == ["data:image/png;base64,"]

    views = world.snapshot(), world.queues(), world.stacks(), world.diagnose()
    for view in *views, world.watchdog_log(), world.compare("{text: text}"):
        page = Page(view._repr_html_())
        assert HOSTILE in page.text
        assert "img" not in page.tags
