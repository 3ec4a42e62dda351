"""The dashboard's widgets on real ranks. test_browser.py puts a browser in front of them."""

import gc
import html
import os
import re
import signal
import threading

import ipywidgets as widgets
import pytest

import ddpkit
from tests.helpers import eventually, is_gone, pids, states
from tests.integration.views.programs import UNEVEN


class Screen:
    def __init__(self, world):
        self._dashboard = world.dashboard()

    def all(self, kind, root=None):
        root = root or self._dashboard
        inner = [
            found for child in getattr(root, "children", ()) for found in self.all(kind, child)
        ]
        return [root] * isinstance(root, kind) + inner

    @property
    def text(self):
        pages = " ".join(widget.value for widget in self.all(widgets.HTML))
        words = html.unescape(re.sub(r"(?s)<style>.*?</style>|<.*?>", "", pages))
        return " ".join([words, *(button.description for button in self.all(widgets.Button))])

    def shows(self, words):
        eventually(lambda: words in self.text)

    def click(self, label, index=0):
        buttons = eventually(
            lambda: [b for b in self.all(widgets.Button) if b.description == label]
        )
        buttons[index].click()

    def open(self, title):
        (tabs,) = self.all(widgets.Tab)
        tabs.selected_index = tabs.titles.index(title)

    def type(self, kind, value):
        (field,) = self.all(kind)
        field.value = value


def dashboard_threads():
    return {thread for thread in threading.enumerate() if "ddpkit-dashboard" in thread.name}


def test_a_step_on_a_waiting_rank_says_whom_it_waits_for(world):
    world.run(UNEVEN, paused=True)
    screen = Screen(world)
    screen.click("Step", 1)
    screen.shows("rank 1 is waiting")
    screen.shows("timeout in 10:00, clock stopped")
    screen.click("Step", 1)
    screen.shows("nothing to step. rank 1: waiting in all_reduce (default group, seq 1), for ranks")
    screen.click("Step all")
    screen.shows("paused before all_reduce (default group, seq 2)")


def test_pause_stops_a_running_world(spawn):
    world = spawn(2)
    screen = Screen(world)
    world.run("while True: dist.barrier()", wait=False)
    screen.shows("✓")
    screen.click("Pause")
    screen.shows("‖ paused")
    assert "paused" in states(world)


def test_a_fault_can_be_removed_and_a_bad_one_is_explained(world):
    screen = Screen(world)
    screen.click("Delay")
    screen.click("delay of 30 s on rank 0 before its next collective  ✕")
    eventually(lambda: "✕" not in screen.text)
    assert world.faults == []

    screen.type(widgets.FloatText, -1)
    screen.click("Delay")
    screen.shows("✗ world.delay(0, seconds=-1): A delay is zero or more seconds")


def test_every_tab_shows_the_hang(stuck):
    screen = Screen(stuck)
    screen.shows("dist.barrier()  ← … rank 2 waiting in barrier (default group, seq 4)")
    screen.open("Stacks")
    screen.shows("└─ rank 2")
    screen.open("Variables")
    screen.shows("batchesrank 2! odd one outfloat32[3, 2]")
    screen.type(widgets.Text, "len(batches)")
    screen.shows("len(batches) differs: rank 2 is the odd one out")
    screen.type(widgets.Text, "dist.barrier()")
    screen.shows("would put one rank out of step")
    screen.click("! barrier")
    screen.shows("rank 2… unfinishedbarrierrun [1], line 4")
    screen.open("Timeline")
    eventually(lambda: any("<img" in page.value for page in screen.all(widgets.HTML)))


def test_output_arrives_while_a_rank_still_runs(spawn):
    world = spawn(2)
    screen = Screen(world)
    screen.open("Output")
    world.run("import time\nfor i in range(5000): print('line', i)\ntime.sleep(600)", wait=False)
    screen.shows("line 4999")
    screen.shows("Only the last 200 lines are shown.")


def test_a_hidden_verdict_waits_for_a_click_in_every_run(spawn):
    world = spawn(4, hide_verdict=True)
    screen = Screen(world)
    for _ in range(2):
        world.run(UNEVEN)
        screen.shows("Can you find the cause")
        screen.shows("… barrier")
        for form in screen.text, repr(world.dashboard()):
            assert "mismatch" not in form
            assert "odd one out" not in form
        screen.click("Reveal the verdict")
        screen.shows("collective-mismatch: rank 2")
        world.cancel()
        screen.shows("ranks 0-3 are idle")


@pytest.mark.parametrize(
    ("blow", "state"), [(signal.SIGSTOP, "⊘ stopped by SIGSTOP"), (signal.SIGKILL, "† dead")]
)
def test_it_outlasts_a_rank_and_follows_a_restart(stuck, blow, state):
    screen, before = Screen(stuck), pids(stuck)
    os.kill(before[1], blow)
    screen.shows(state)
    screen.shows("… all_reduce")
    screen.click("Restart")
    screen.shows("ranks 0-3 are idle")
    assert set(pids(stuck)).isdisjoint(before)


def test_a_rank_that_holds_the_gil_shows_as_not_responding(spawn):
    world = spawn(2)
    screen = Screen(world)
    world.run("import ctypes\nif rank: ctypes.PyDLL(None).sleep(600)\ndist.barrier()", wait=False)
    screen.shows("⊘ not responding")
    screen.shows("… waiting")


def test_a_refresh_reads_no_more_of_a_long_run_than_of_a_short_one(spawn):
    world = spawn(2)
    kept = []
    for calls in 20, 500:
        world.run(f"for _ in range({calls}): dist.barrier()")
        kept.append(len(world._dashboard_source().read().trace.ranks[0].collectives))
    assert kept[0] == kept[1]


def test_its_threads_end_with_its_world(world):
    others = dashboard_threads()
    screen = Screen(world)
    assert world.dashboard() is world.dashboard()
    screen.click("Run")
    screen.shows("world.resume()")
    world.close()
    screen.shows("This world is closed")
    eventually(lambda: dashboard_threads() <= others)
    with pytest.raises(ddpkit.StateError, match="closed"):
        world.dashboard()


def test_it_does_not_keep_a_forgotten_world_open(spawn):
    forgotten = ddpkit.spawn(2, backend="gloo")
    screen, ranks = Screen(forgotten), pids(forgotten)
    spawn(1)
    del forgotten
    eventually(lambda: gc.collect() >= 0 and all(map(is_gone, ranks)))
    screen.shows("This world is closed")


def test_a_loaded_trace_has_the_tabs_but_no_controls(stuck, tmp_path):
    stuck.save(tmp_path / "hang.json")
    screen = Screen(ddpkit.load(tmp_path / "hang.json"))
    screen.shows("collective-mismatch: rank 2")
    screen.click("! barrier")
    screen.shows("rank 2… unfinishedbarrier")
    screen.click("✓ all_reduce")
    screen.shows("rank 2✓ finishedall_reduce")
    assert "Step" not in screen.text


def test_rewind_pauses_the_ranks_before_the_cause(stuck):
    screen = Screen(stuck)
    screen.click("Rewind")
    screen.shows("Ranks 0-3 are paused just before line")
    assert states(stuck) == ["paused"] * 4
    screen.click("Rewind")
    screen.shows("There is nothing to rewind to")
