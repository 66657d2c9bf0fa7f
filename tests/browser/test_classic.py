"""The classic notebook, which has no sidebar. These run where notebook 6 is installed."""

import importlib.metadata

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.lab import CHROMIUM, Server, launch_browser

IS_CLASSIC = importlib.metadata.version("notebook").startswith("6.")
pytestmark = pytest.mark.skipif(not (CHROMIUM and IS_CLASSIC), reason="it needs Chromium and notebook 6")
expect.set_options(timeout=45_000)

LOOP = """
    %%parallel -n 2
    for n in range(6):
        while n > 1 and not os.path.exists("go"):
            time.sleep(0.05)
"""


def test_the_bar_and_the_monitor_are_live_and_then_stay(tmp_path):
    server = Server(tmp_path, classic=True)
    try:
        server.write_notebook("a.ipynb", "%load_ext parallel_magics\nimport os, time", "%monitor", LOOP)
        with sync_playwright() as playwright:
            page = launch_browser(playwright).new_page(viewport={"width": 1100, "height": 900})
            page.goto(f"{server.url}notebooks/a.ipynb?token={server.token}")
            page.wait_for_function("window.Jupyter?.notebook?.kernel?.info_reply?.status && !!Jupyter.WidgetManager")
            page.evaluate("Jupyter.notebook.execute_all_cells()")
            monitor, line = page.locator(".parallel-magics-monitor"), page.locator(".cell").last.locator(".output")
            expect(line).to_contain_text("2 of 6 items")
            expect(line.locator("progress")).to_be_visible()
            expect(monitor).to_contain_text("2 of 6")
            expect(monitor).to_contain_text("#2: 2")
            page.screenshot(path=tmp_path / "running.png")
            (tmp_path / "go").touch()
            expect(line).to_contain_text("6 items in")
            expect(monitor).to_contain_text("finished")
    finally:
        server.stop()
