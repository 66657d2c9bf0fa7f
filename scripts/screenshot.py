"""Takes the README's screenshots of a real job in JupyterLab. It needs the test extra, and Chromium."""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from tests.support.lab import Lab, Server, launch_browser  # noqa: E402

CELLS = [
    """
    %load_ext parallel_magics
    import ast, collections, glob, os, tokenize

    os.chdir(os.path.dirname(ast.__file__))
    files = glob.glob("**/*.py", recursive=True)
    files = sorted(path for path in files if "site-packages" not in path)

    def names_in(path):
        with tokenize.open(path) as file:
            tokens = list(tokenize.generate_tokens(file.readline))
        return [t.string for t in tokens if t.type == tokenize.NAME]
    """,
    """
    %%parallel -n 4 --errors continue
    counts = collections.Counter()
    for path in files * 8:
        counts.update(names_in(path))
    """,
]

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    server = Server(folder)
    try:
        page = launch_browser(playwright).new_page(viewport={"width": 1160, "height": 700}, device_scale_factor=1.5)
        lab = Lab(server, page)
        lab.open("names.ipynb", *CELLS)
        lab.command("application:toggle-left-area")
        lab.command("parallel-magics:open")
        lab.run(0)
        lab.run(1)
        lab.panel.locator(".pm-job").wait_for()
        lab.set_sidebar_width(330)
        page.wait_for_timeout(27_000)
        for theme in ("Light", "Dark"):
            lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            page.wait_for_timeout(3000)
            page.screenshot(path=ROOT / "docs" / f"sidebar-{theme.lower()}.png")
    finally:
        server.stop()
