"""The dashboard in real JupyterLab, clicked through as a user would."""

import nbformat
import pytest
from playwright.sync_api import expect

from tests.integration.views.lab import CHROMIUM, jupyterlab
from tests.integration.views.programs import HOSTILE, UNEVEN

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")


@pytest.fixture
def lab(tmp_path):
    with jupyterlab(tmp_path) as lab:
        yield lab


def test_step_delay_hang_and_cancel(lab):
    lab.open(
        "hang.ipynb",
        "import ddpkit\nworld = ddpkit.spawn(4, backend='gloo')",
        f"%%ranks --paused\nprint({HOSTILE!r})\n{UNEVEN}",
        "world.dashboard()",
    )
    lab.run_all()
    dashboard = lab.page.locator(".dk-dashboard")
    states = dashboard.locator(".dk-state .dk-chip")
    still = lab.page.locator(".dk-still")

    def button(name):
        return dashboard.get_by_role("button", name=name, exact=True)

    expect(states).to_have_text(["‖ paused"] * 4)
    button("Step").first.click()
    expect(states).to_contain_text(["waiting", "paused", "paused", "paused"])

    dashboard.get_by_label("Delay rank").select_option("3")
    dashboard.get_by_role("spinbutton").fill("500")
    button("Step all").click()
    expect(button("✓ all_reduce")).to_have_count(4)
    button("Delay").click()
    fault = dashboard.get_by_role("button", name="delay of 500 s on rank 3")
    expect(fault).to_be_visible()
    button("Run").click()
    expect(states).to_contain_text(["waiting", "waiting", "waiting", "delayed"])
    expect(dashboard).to_contain_text("No finding")
    expect(dashboard).to_contain_text("timeout in 9:")

    button("Cancel").click()
    expect(states).to_have_text(["○ idle"] * 4)
    lab.run_cell(1)
    expect(states).to_have_text(["‖ paused"] * 4)
    button("Run").click()
    expect(dashboard.locator("summary")).to_contain_text("collective-mismatch: rank 2 called")
    button("! barrier").click()
    expect(dashboard.get_by_role("row", name="rank 2 … unfinished barrier")).to_be_visible()
    dashboard.get_by_role("tab", name="Output").click()
    expect(dashboard.get_by_text(f"[0-3] {HOSTILE}")).to_be_visible()

    # What a reader with no kernel gets is the hang, not the pause that the cell first showed.
    expect(still).to_contain_text("! barrier")
    expect(still).to_be_hidden()
    lab.command("docmanager:save")
    saved = nbformat.read(lab.folder / "hang.ipynb", 4).cells[2].outputs[-1].data
    assert "collective-mismatch: rank 2" in saved["text/plain"]
    assert "! barrier" in saved["text/html"]

    button("Cancel").click()
    expect(states).to_have_text(["○ idle"] * 4)
    expect(dashboard.get_by_role("alert")).to_have_count(0)

    expect(still).to_contain_text("idle")
    lab.command("docmanager:save")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.page.reload()
    expect(still).to_be_visible()
    expect(lab.page.get_by_text("model not found")).to_be_hidden()
