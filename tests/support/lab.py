"""A real Jupyter server on loopback, and Chromium to look at it. The screenshot and a benchmark use it too."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
PANEL = "#parallel-magics-panel"
_QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
_CLASSIC = ["--NotebookApp.base_url=/some/base/"]
_LAB = [
    "--ServerApp.base_url=/some/base/",
    "--expose-app-in-browser",
    "--LabApp.extension_manager=readonly",
    "--JupyterNotebookApp.expose_app_in_browser=True",
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


def in_state(state):
    """On a slow machine, a worker that waits for the test may have come to count as stalled."""
    return ":is([data-state=busy], [data-state=stalled])" if state == "busy" else f"[data-state={state}]"


def launch_browser(playwright):
    return playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET_BROWSER)


class Server:
    def __init__(self, folder, *options, environment=None, classic=False):
        self.folder, self.token = Path(folder), secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.runtime = f"http://127.0.0.1:{port}/some/base/", self.folder / ".runtime"
        env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
            env[name] = str(self.folder / f".{name.lower()}")
        env |= {"JUPYTER_RUNTIME_DIR": str(self.runtime), "JUPYTER_TOKEN": self.token, **(environment or {})}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        self.set("@jupyterlab/apputils-extension:notification", fetchNews="false", checkForUpdates=False)
        command = [sys.executable, "-m", "notebook" if classic else "jupyterlab", "--no-browser", "--allow-root"]
        command += ["--ip=127.0.0.1", f"--port={port}", *(_CLASSIC if classic else _LAB), *options]
        with open(self.folder / ".log", "w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while True:
            try:
                self.request("api/status")
                return
            except OSError:
                assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / ".log").read_text()
                time.sleep(0.2)

    def set(self, plugin, **settings):
        package, name = plugin.split(":")
        file = self.folder / ".jupyter_config_dir/lab/user-settings" / package / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))

    def request(self, path, method="GET", token=True):
        """The status, and the body."""
        headers = {"Authorization": f"token {self.token}"} if token else {}
        request = urllib.request.Request(self.url + path, b"{}" if method == "POST" else None, headers, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return error.code, None

    def write_notebook(self, name, *sources):
        cells = [
            {"cell_type": "code", "id": f"c{n}", "metadata": {}, "outputs": [], "execution_count": None}
            | {"source": textwrap.dedent(source).strip()}
            for n, source in enumerate(sources)
        ]
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
        (self.folder / name).write_text(json.dumps(notebook))

    def kill_kernels(self):
        for kernel in psutil.Process(self.process.pid).children():
            kernel.kill()
        for session in self.request("api/sessions")[1]:
            self.request(f"api/sessions/{session['id']}", "DELETE")

    def stop(self):
        for process in [*psutil.Process(self.process.pid).children(), self.process]:
            process.kill()
        self.process.wait()


class Lab:
    """One page of JupyterLab, or of Notebook 7."""

    def __init__(self, server, page):
        self.server, self.page, self.panel = server, page, page.locator(PANEL)
        page.set_default_timeout(60_000)

    def visit(self, path):
        self.page.goto(f"{self.server.url}{path}?token={self.server.token}")
        self.wait_for_kernel()

    def open(self, name, *cells):
        self.server.write_notebook(name, *cells)
        if self.page.url == "about:blank":
            self.visit(f"lab/workspaces/w{secrets.token_hex(4)}/tree/{name}")
        else:
            self.command("docmanager:open", path=name)
            self.wait_for_kernel(name)

    def close_documents(self):
        self.page.evaluate("[...window.jupyterapp?.shell.widgets('main') ?? []].forEach(each => each.dispose())")

    def wait_for_kernel(self, name=None):
        ready = """name => {
            const context = window.jupyterapp?.shell.currentWidget?.sessionContext, kernel = context?.session?.kernel;
            const idle = kernel?.connectionStatus === 'connected' && kernel.status === 'idle';
            return idle && (name ?? context.name) === context.name;
        }"""
        self.page.wait_for_function(ready, arg=name)
        self.page.evaluate("window.jupyterapp.restored")

    def command(self, name, **arguments):
        """It does not wait for the command to end."""
        self.page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run(self, cell):
        self.page.evaluate("n => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = n }", cell)
        self.command("notebook:run-cell")

    @property
    def kernel_id(self):
        return self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.id")

    def workers(self, state=None):
        return self.panel.locator(f".pm-worker[data-role=pool]{in_state(state) if state else ''}")

    def set_sidebar_width(self, pixels):
        box = self.panel.bounding_box()
        self.page.mouse.move(box["x"] - 1, 300)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + box["width"] - pixels - 1, 300, steps=3)
        self.page.mouse.up()
