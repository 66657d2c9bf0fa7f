"""The sidebar and its routes, in Chromium against a real JupyterLab."""

import os
import re
import signal
import textwrap
import time
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import Cluster
from tests.support.lab import CHROMIUM, PANEL, Lab, Server, in_state, launch_browser

pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("REQUIRE_BROWSER")), reason="Chromium is not on PATH")
expect.set_options(timeout=45_000)

SETUP = """
%load_ext parallel_magics
import ctypes, os, time, parallel_magics as pm
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
"""
HOSTILE = "<img src=x onerror=window.hacked=1>"


def waiting_loop(gate, options=""):
    return f"%%parallel -n 2 {options}\nfor name in ['a', 'b', 'c']:\n    wait_for('{gate}')\nprint('all', 'done')"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lab"))
    server.set("parallel-magics:plugin", refreshSeconds=0.3)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "Chromium is not on PATH"
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@contextmanager
def opened(server, browser):
    page, errors = browser.new_page(viewport={"width": 1300, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error.stack or ""))
    yield Lab(server, page)
    page.close()
    server.kill_kernels()
    assert not [error for error in errors if "parallel-magics" in error]


@pytest.fixture
def new_lab(server, browser):
    with opened(server, browser) as lab:
        yield lab


@pytest.fixture(scope="module")
def lasting_lab(server, browser):
    with opened(server, browser) as lab:
        yield lab


@pytest.fixture
def lab(lasting_lab):
    """A page that has no document open. Loading JupyterLab takes longer than most tests."""
    yield lasting_lab
    lasting_lab.close_documents()
    lasting_lab.server.kill_kernels()


def start(lab, name, *cells):
    lab.open(name, SETUP, *cells)
    lab.command("parallel-magics:open")
    lab.run(0)
    lab.run(1)


def release(lab, gate):
    (lab.server.folder / gate).touch()


def outputs(lab):
    return lab.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Notebook")


def run_after_error(lab, words, cell):
    """The error would abort a cell that came sooner."""
    expect(outputs(lab)).to_contain_text(words)
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status == 'idle'")
    lab.run(cell)


def test_workers_change_state_through_a_loop_a_death_and_a_reload(new_lab):
    lab = new_lab
    lab.open("states.ipynb", SETUP, waiting_loop("states", "--errors continue"))
    lab.page.get_by_title("Show the Parallel sidebar").click()
    expect(lab.panel).to_contain_text("%load_ext parallel_magics")
    lab.run(0)
    lab.run(1)
    expect(lab.workers("busy")).to_have_count(2)
    expect(lab.panel).to_contain_text("#1: 'b'")
    expect(lab.panel).to_contain_text("No GPU found.")
    os.kill(int(lab.workers().first.get_attribute("data-pid")), signal.SIGKILL)
    expect(lab.workers("dead")).to_contain_text("SIGKILL")
    expect(lab.panel.locator(".pm-job")).to_contain_text("1 failed")
    expect(lab.panel.locator(".pm-chart .js-plotly-plot")).to_have_count(2)
    lab.page.on("dialog", lambda dialog: dialog.accept())
    lab.page.reload()
    expect(lab.workers("busy")).to_have_count(2)
    release(lab, "states")
    expect(lab.workers("idle")).to_have_count(2)
    expect(lab.panel.locator(".pm-job[data-state=finished]")).to_contain_text("2 of 3")


def test_an_item_keeps_its_index_and_shows_where_it_is_cut(lab):
    items = "[pathlib.Path('/data' * 30, 'scan_7.tif'), 'https://example.org/a/index.html', '<a>x</a>.txt']"
    start(lab, "paths.ipynb", f"import pathlib\npm.map(lambda _: wait_for('paths'), {items}, workers=3);")
    for text in ("#0: '…/scan_7.tif'", "#1: 'https://example.org/a/index.html'", "#2: '<a>x</a>.txt'"):
        expect(lab.panel.locator(".pm-item").get_by_text(text, exact=True)).to_be_visible()
    release(lab, "paths")
    expect(lab.panel.locator(".pm-job[data-state=finished]")).to_contain_text("3 of 3")


FAILING = """
def parse(n):
    divisor = n - 7
    if not divisor:
        raise ValueError("words " * 40 + "and the cause at their end")
pm.map(parse, range(9), workers=2)
"""


def test_a_failure_opens_to_its_traceback_and_the_debugger_reads_the_workers_variable(lab):
    start(lab, "debug.ipynb", FAILING, "%debug")
    lab.panel.get_by_text("1 failed").click()
    lab.panel.locator(".pm-failure summary").click()
    expect(lab.panel.locator(".pm-failure pre")).to_contain_text(
        re.compile(r"last\):\s+cell \[2\], line 4, in parse.*the cause at", re.S)
    )
    run_after_error(lab, "Raised by item 7", 2)
    for line, shown in (("p divisor + 4000 + n", "4007"), ("q", "(Pdb)  q")):
        prompt = outputs(lab).locator(".jp-Stdin-input:visible")
        expect(prompt).to_have_count(1)
        prompt.fill(line)
        prompt.press("Enter")
        expect(outputs(lab)).to_contain_text(shown)


def test_a_job_that_ends_just_before_a_long_call_in_c_is_finished(lab):
    start(lab, "ended.ipynb", "pm.map(time.sleep, [0.1] * 20, workers=2)\nctypes.PyDLL(None).sleep(60)")
    expect(lab.panel.locator(".pm-job[data-state=finished]")).to_contain_text("20 of 20", timeout=30_000)


WAITING = """
import types
class Busy(Exception):
    response = types.SimpleNamespace(status_code=429, headers={"Retry-After": "60"})
def fetch(n):
    if n == 2:
        wait_for("calls")
    if n == 400:
        raise Busy
    time.sleep(0.2)
pm.map(fetch, range(1000), io=200, retries=1)
"""


def test_a_job_in_threads_is_one_row_with_its_pause_and_the_stack_of_a_stalled_call(lab):
    start(lab, "calls.ipynb", WAITING)
    job = lab.panel.locator(".pm-job")
    expect(job.locator(".pm-waits")).to_contain_text(re.compile(r"^1 in flight · 1 retry · paused for \d+ s"))
    expect(lab.workers()).to_have_count(0)
    expect(outputs(lab)).to_contain_text(re.compile(r"1 in flight, 1 retry, paused for"))
    expect(job.locator(".pm-stack")).to_contain_text(re.compile(r"#2: 2.*wait_for, at.*fetch, at"))
    expect(lab.panel).to_contain_text("The call for item 2 (2) has not returned in")
    lab.panel.get_by_label("Cancel fetch").click()
    expect(outputs(lab)).to_contain_text("cancelled from the monitor")


KEEPING = """
def score(n):
    wait_for("kept") if n > 31 else time.sleep(0.1 * (n > 29))
pm.map(score, range(30), keep="scores", progress=False)
pm.map(score, range(34), workers=2, keep="scores");
"""


def test_kept_items_are_counted_apart(lab):
    start(lab, "kept.ipynb", KEEPING)
    expect(lab.panel.locator(".pm-job[data-state=running]")).to_contain_text("32 of 34 · 30 kept")
    expect(outputs(lab)).to_contain_text("32 of 34 items, 30 kept")
    release(lab, "kept")
    expect(outputs(lab)).to_contain_text("30 were kept from before.")


def test_stack_restart_and_cancel_work_mid_cell_and_by_keyboard(lab):
    start(lab, "buttons.ipynb", waiting_loop("buttons"), "pm.last_job().resume()")
    expect(lab.workers("busy")).to_have_count(2)
    lab.panel.get_by_label("Show the stack of worker 1").click()
    expect(lab.panel.locator(".pm-stack")).to_contain_text(re.compile(r"wait_for, at .* in cell \[1\], line [45]"))
    pid = lab.workers().first.get_attribute("data-pid")
    lab.panel.get_by_label("Restart worker 0").click()
    expect(lab.panel.locator(f"[data-pid='{pid}']")).to_have_count(0)
    expect(lab.workers("busy")).to_have_count(2)
    lab.command("parallel-magics:kernel-stack")
    expect(lab.panel.locator("[data-role=kernel] .pm-stack")).to_contain_text("for name in")
    lab.panel.focus()
    lab.page.keyboard.press("Tab")
    expect(lab.panel.get_by_label(re.compile(r"Cancel Loop in cell \[\d+\], line 2"))).to_be_focused()
    lab.page.keyboard.press("Enter")
    expect(outputs(lab)).to_contain_text("cancelled from the monitor")
    expect(lab.panel.locator(".pm-job[data-state=cancelled]")).to_be_visible()
    release(lab, "buttons")
    run_after_error(lab, "cancelled from the monitor", 2)
    expect(outputs(lab)).to_contain_text("all done")


def test_the_cell_and_the_sidebar_count_alike_after_a_cancel(lab):
    loop = """
        %%parallel -n 2 --chunk 1
        out = []
        for n in range(12):
            n == 5 and wait_for("never")
            out.append(n)
    """
    stream = "stream = pm.imap(wait_for, ['.', 'never'])\nnext(stream)"
    start(lab, "counts.ipynb", loop, stream, "print(pm.last_job())")
    expect(lab.panel.locator(".pm-job")).to_contain_text("11 of 12")
    expect(outputs(lab)).to_contain_text("11 of 12 items")  # a job that ends before it has a bar gets no closing line
    lab.command("parallel-magics:cancel")
    expect(outputs(lab)).to_contain_text(re.compile("stopped after 5 of 12 .* 6 more had finished out of turn"))
    expect(lab.panel.locator(".pm-job[data-state=cancelled]")).to_contain_text("5 of 12")
    run_after_error(lab, "cancelled from the monitor", 2)
    expect(lab.panel.locator(".pm-job[data-state=running]")).to_contain_text("1 of 2")
    lab.panel.get_by_label("Cancel wait_for").click()
    expect(lab.panel.locator(".pm-job[data-state=cancelled]")).to_have_count(2)
    lab.run(3)
    expect(outputs(lab)).to_contain_text("wait_for: cancelled, 1 done")


def test_it_goes_on_while_c_code_holds_the_kernels_gil(lab):
    cell = """
        stream = pm.imap(wait_for, ["gil", "never"], workers=2)
        wait_for("hold")
        os.remove("hold"), ctypes.PyDLL(None).sleep(600)
    """
    start(lab, "gil.ipynb", cell)
    expect(lab.workers("busy")).to_have_count(2)
    expect(lab.panel.get_by_label("Cancel wait_for")).to_be_visible()
    release(lab, "hold")
    while (lab.server.folder / "hold").exists():
        time.sleep(0.05)
    release(lab, "gil")
    expect(lab.workers("idle")).to_have_count(1)
    lab.panel.get_by_label("Show the stack of the kernel").click()
    expect(lab.panel.locator(".pm-stack")).to_contain_text("ctypes.PyDLL(None).sleep(600)")
    expect(lab.panel.locator(".pm-finding[data-kind=stalled]")).to_contain_text("item 1 ('never')")
    lab.command("parallel-magics:cancel")
    expect(lab.workers("idle")).to_have_count(2)
    expect(lab.panel.locator(".pm-job")).to_contain_text("cancelling")
    expect(lab.panel.locator("[data-role=kernel][data-state=busy]")).to_be_visible()


def test_notebooks_and_consoles_are_kept_apart_and_a_restart_leaves_no_rows(lab):
    start(lab, "first.ipynb", "pm.map(abs, range(7), workers=3)")
    expect(lab.workers("idle")).to_have_count(3)
    first = lab.kernel_id
    start(lab, "second.ipynb", "pm.map(str, range(5), workers=1)")
    expect(lab.panel.locator(".pm-job")).to_contain_text("5 of 5")
    expect(lab.workers()).to_have_count(1)
    lab.command("console:create", kernelPreference={"id": first}, activate=True)
    expect(lab.workers()).to_have_count(3)
    expect(lab.panel.locator(".pm-title")).to_contain_text("Console")
    lab.command("docmanager:open", path="first.ipynb")
    expect(lab.panel.locator(".pm-title")).to_contain_text("first.ipynb")
    assert lab.server.request(f"api/kernels/{first}/restart", "POST")[0] == 200
    expect(lab.panel).to_contain_text("No parallel work yet")
    expect(lab.panel.locator(".pm-worker, .pm-job")).to_have_count(0)
    assert not list(lab.server.runtime.glob(f"parallel-magics-*{first}*"))


def test_a_hidden_panel_does_not_poll_and_the_status_bar_still_shows_progress(lab):
    start(lab, "hidden.ipynb", waiting_loop("hidden"))
    expect(lab.workers("busy")).to_have_count(2)
    lab.command("application:toggle-right-area")
    expect(lab.panel).to_be_hidden()
    lab.page.wait_for_timeout(1000)
    requests = []
    lab.page.on("request", lambda request: "parallel-magics/kernels" in request.url and requests.append(request))
    lab.page.wait_for_timeout(2000)
    expect(lab.page.locator(".pm-status")).to_have_text("0 of 3")
    assert requests == []


def test_users_text_stays_text_in_the_sidebar_the_monitor_and_the_plot(lab):
    job = f"""
        def work(item): int(item) if len(item) < 99 else wait_for("text")
        work.__name__ = {HOSTILE!r}
        pm.map(work, [{HOSTILE!r}, {HOSTILE!r} * 999], workers=2, errors="continue");
    """
    start(lab, "text.ipynb", "%monitor", job, "pm.last_job().plot()")
    lab.run(2)
    monitor = lab.page.locator(".parallel-magics-monitor")
    for view in (lab.panel, lab.page.locator(".jupyter-widgets .parallel-magics-monitor")):
        expect(view).to_contain_text(re.compile(f"1: '{re.escape(HOSTILE)}"))
    lab.panel.get_by_text("1 failed").click()
    expect(lab.panel.locator(".pm-failures")).to_contain_text(HOSTILE)
    assert len(lab.panel.inner_text()) < 4000
    release(lab, "text")
    expect(monitor).to_contain_text("finished")
    expect(lab.page.locator(".jupyter-widgets .parallel-magics-monitor")).to_have_count(0)
    lab.run(3)
    expect(outputs(lab).locator(".gtitle")).to_have_text(HOSTILE)
    lab.page.evaluate("document.querySelector('.jp-Notebook .js-plotly-plot').scrollIntoView()")
    outputs(lab).locator(".bars .point").first.hover(force=True)
    expect(outputs(lab).locator(".hovertext")).to_contain_text("<img src=x")
    assert lab.page.locator("img[src=x]").count() == 0 and lab.page.evaluate("window.hacked") is None


def test_sixty_four_workers_fit_a_narrow_panel(lab):
    start(lab, "many.ipynb", "pm.map(wait_for, ['many'] * 40, workers=64)")
    expect(lab.workers()).to_have_count(64)
    expect(lab.panel.locator(f".pm-overview {in_state('busy')}")).to_have_count(40)
    usual = lab.panel.bounding_box()["width"]
    lab.set_sidebar_width(100)
    widths = lab.panel.locator(".pm-scroller").evaluate("node => [node.scrollWidth, node.clientWidth]")
    assert widths[0] <= widths[1] < 300
    name = lab.workers().last.locator(".pm-name")
    name.scroll_into_view_if_needed()
    assert name.evaluate("node => node.scrollWidth <= node.clientWidth")
    lab.set_sidebar_width(usual)


def test_the_panel_opens_in_notebook_7(new_lab):
    lab = new_lab
    lab.server.write_notebook("seven.ipynb", SETUP, "%monitor", waiting_loop("seven"))
    lab.visit("notebooks/seven.ipynb")
    lab.command("parallel-magics:open")
    for cell in range(3):
        lab.run(cell)
    expect(lab.page.locator(PANEL)).to_be_visible()
    expect(lab.workers("busy")).to_have_count(2)
    expect(lab.page.locator(".parallel-magics-monitor")).to_contain_text("#1: 'b'")
    expect(lab.page.locator(".jp-OutputArea").last).to_contain_text("0 of 3 items")
    lab.page.screenshot(path=lab.server.folder / "seven.png")


def test_routes_need_a_token_and_reach_only_that_kernel(lab):
    start(lab, "own.ipynb", "import json\npm.map(abs, [1], workers=1)\nprint(json.dumps(sorted(pm.snapshot())))")
    expect(lab.workers("idle")).to_have_count(1)
    request, route = lab.server.request, f"parallel-magics/kernels/{lab.kernel_id}"
    snapshot = request(route)[1]
    expect(outputs(lab)).to_contain_text(str(sorted(snapshot)).replace("'", '"'))
    worker = snapshot["workers"][1]
    for action in ("cancel", "stack", "restart"):
        assert request(f"{route}/{action}/{worker['id']}", "POST", token=False)[0] == 403
        assert request(f"{route}/{action}/{os.getpid()}", "POST")[0] == 404
    assert request(route, token=False)[0] == 403 and request(f"{route}/restart/kernel", "POST")[0] == 404
    assert request("parallel-magics/kernels/no-such-kernel")[0] == 404
    other = f"parallel-magics/kernels/{request('api/kernels', 'POST')[1]['id']}"
    assert request(other)[1]["workers"] == [] and request(f"{other}/restart/{worker['id']}", "POST")[0] == 404
    assert psutil.Process(worker["pid"]).status() != "zombie"


def test_routes_ask_the_servers_authorizer(tmp_path):
    (tmp_path / "reader.py").write_text(
        "import os\nfrom jupyter_server.auth import Authorizer\n"
        "class Reader(Authorizer):\n"
        "    def is_authorized(self, handler, user, action, resource):\n"
        "        return resource != 'kernels' or (action == 'read' and not os.path.exists('deny'))"
    )
    server = Server(tmp_path, "--ServerApp.authorizer_class=reader.Reader", environment={"PYTHONPATH": str(tmp_path)})
    try:
        route = "parallel-magics/kernels/any"
        assert (server.request(route)[0], server.request(f"{route}/stack/kernel", "POST")[0]) == (404, 403)
        (tmp_path / "deny").touch()
        assert server.request(route)[0] == 403
    finally:
        server.stop()


def test_a_fit_shows_a_slow_loader_and_then_a_slow_model(lab):
    fit = """
        import torch
        from fastai.basics import Callback, CancelFitException, DataLoaders, Learner, MSELossFlat, TfmdDL
        class Rows:
            def __len__(self): return 100_000
            def __getitem__(self, i): return time.sleep(0.05 * (slow == "loader")) or (torch.ones(2), torch.ones(1))
        class Step(Callback):
            def after_batch(self):
                time.sleep(0.3 * (slow == "model"))
                if os.path.exists(slow): raise CancelFitException
        slow, dls = None, DataLoaders(*(TfmdDL(Rows(), 4, num_workers=2) for _ in "tv"))
        for slow in ("loader", "model"):
            Learner(dls, torch.nn.Linear(2, 1), MSELossFlat(), cbs=Step()).fit(1)
    """
    lab.open("fit.ipynb", SETUP, "%monitor", fit)
    lab.command("parallel-magics:open")
    for cell in range(3):
        lab.run(cell)
    section = lab.panel.get_by_role("region", name="Loader dls.train")
    for slow, words in (("loader", "pm.diagnose(dls.train)"), ("model", "4 of 4")):
        expect(section).to_have_attribute("data-verdict", f"{slow}-bound", timeout=120_000)
        expect(section).to_contain_text(words)
        expect(section.locator(".pm-worker")).to_have_count(2)
        expect(section.locator(".main-svg").first).to_be_attached()
        expect(lab.page.locator(".parallel-magics-monitor")).to_contain_text(f"{slow}-bound")
        release(lab, slow)


def test_remote_workers_are_grouped_by_host_and_their_buttons_work(lab, tmp_path):
    cluster = Cluster(tmp_path)
    try:
        loop = waiting_loop("remote").replace("-n 2", "--pool client")
        start(lab, "remote.ipynb", f"{textwrap.dedent(cluster.connect)}\nprint('connected')", loop)
        expect(outputs(lab).locator(".jp-OutputArea").get_by_text("connected")).to_be_visible(timeout=90_000)
        lab.run(2)
        rows = lab.panel.locator(f"ul[data-title='{os.uname().nodename}'] .pm-worker{in_state('busy')}")
        expect(rows).to_have_count(2)
        expect(rows.first).to_contain_text(re.compile(r"\d+ MB(busy|stalled) ([2-9]|\d\d)"))
        rows.first.get_by_label("Show the stack").click()
        expect(rows.first).to_contain_text("wait_for, at")
        pid = rows.first.get_attribute("data-pid")
        rows.first.get_by_label("Restart").click()
        expect(lab.panel.locator(f"[data-pid='{pid}']")).to_have_count(0)
        release(lab, "remote")
        expect(outputs(lab)).to_contain_text("all done")
    finally:
        cluster.stop()


# Each form finishes as many of its eight items as the test has allowed, by files, and so the test knows the true count.
COUNTED = """
import pandas as pd
def item(n):
    time.sleep(0.15)
    wait_for(f"{FORM}-{n // 4}") if n >= 4 else None
    return n
def survey(): return [item(n) for n in range(8)]
def simulate():
    state = 0
    for step in range(8):
        state = item(step + 0 * state) + sum([time.sleep(0.03) or state + k for k in range(8)])
"""
FORMS = {
    "loop": "%%parallel -n 2 --chunk 1\nfor n in range(8):\n    item(n)",
    "steps": "%%parallel -n 2\nsimulate()",
    "call": "%%parallel -n 2 --chunk 1\nsurvey()",
    "apply": "%%parallel -n 2 --chunk 1\npd.Series(range(8)).apply(item)",
    "io": "%%parallel --io 3\nfor n in range(8):\n    item(n)",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_bar_the_row_and_the_status_bar_have_the_true_count_and_cancel_stops_the_cell(lab, form):
    start(lab, f"{form}.ipynb", f"FORM = {form!r}\n%workers start -n 2{COUNTED}", FORMS[form])
    lab.run(2)
    row = lab.panel.locator(".pm-job[data-state=running]")
    expect(row).to_have_count(1)
    expect(row).to_contain_text("4 of 8")
    expect(lab.page.locator(".pm-status")).to_have_text("4 of 8")
    expect(outputs(lab).locator("progress")).to_have_count(1)
    expect(outputs(lab)).to_contain_text("4 of 8 items")
    screenshots(lab, form)
    row.get_by_label(re.compile("Cancel Loop")).click()
    expect(outputs(lab)).to_contain_text(re.compile("cancelled from the monitor|KeyboardInterrupt"))
    expect(lab.panel.locator(".pm-job")).to_have_count(1)
    expect(lab.panel.locator(".pm-job")).to_have_attribute("data-state", "cancelled")
    expect(lab.panel.get_by_role("alert")).to_have_count(0)
    release(lab, f"{form}-1")


def test_an_error_in_a_comprehension_inside_a_call_ends_the_row(lab):
    failing = "def survey(): return [item(n) / (n - 6) for n in range(8)]"
    start(lab, "error.ipynb", f"FORM = 'error'\n%workers start -n 2{COUNTED}{failing}", FORMS["call"])
    lab.run(2)
    expect(lab.panel.locator(".pm-job[data-state=running]")).to_contain_text("4 of 8")
    release(lab, "error-1")
    expect(outputs(lab)).to_contain_text("ZeroDivisionError")
    expect(lab.panel.locator(".pm-job")).to_have_count(1)
    expect(lab.panel.locator(".pm-job")).to_have_attribute("data-state", "stopped")
    expect(lab.panel.locator(".pm-job")).to_contain_text("6 of 8")
    screenshots(lab, "error")


def screenshots(lab, name):
    """With SCREENSHOTS set to a folder, save the page in both themes, for a person to look at."""
    for theme in ("Dark", "Light") if (folder := os.environ.get("SCREENSHOTS")) else ():
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        lab.page.screenshot(path=f"{folder}/{name}-{theme}.png")


def test_the_sidebar_has_the_switch_and_the_report(lab):
    cells = "pids = {time.sleep(0.05) or os.getpid() for _ in range(60)}\nprint(len(pids) > 1)", "%parallel report"
    start(lab, "switch.ipynb", "%workers start -n 2\ntime.sleep(0.6)", *cells)
    with lab.page.expect_response(re.compile("/switch/on")):
        lab.panel.get_by_role("switch").click()
    lab.run(2)
    expect(outputs(lab)).to_contain_text("True")
    lab.panel.get_by_text(re.compile("Slow cells")).click()
    expect(lab.panel.locator(".pm-cell", has_text="pids")).to_contain_text(re.compile(r"\d\d% in workers"))
    expect(lab.panel.locator(".pm-cell", has_text="%workers")).to_contain_text("It ran without %%parallel")
    expect(lab.panel.get_by_role("switch")).to_be_checked()
    expect(lab.panel.get_by_role("region", name="Memory")).to_contain_text(re.compile(r"B of [\d.]+ [MG]B"))
    lab.run(3)
    expect(outputs(lab)).to_contain_text("In workers")
    screenshots(lab, "switch")


BACKGROUND = """%%parallel -n 2 --chunk 1 --background
for n in range(4):
    wait_for(f"background-{n}")
    print("item", n)
"""


def cell_output(lab, number):
    return lab.page.locator(".jp-NotebookPanel:visible .jp-Cell").nth(number).locator(".jp-OutputArea")


def test_a_background_cell_leaves_the_notebook_free_and_keeps_its_output_through_a_reload(new_lab):
    lab = new_lab
    start(lab, "background.ipynb", BACKGROUND, "print('quick')", "%parallel wait")
    release(lab, "background-0")
    lab.run(2)
    expect(cell_output(lab, 2)).to_have_text("quick")
    expect(cell_output(lab, 1)).to_contain_text(re.compile("item 0.*Runs in the background", re.S))
    row = lab.panel.locator(".pm-job[data-state=running]")
    expect(row).to_contain_text(re.compile(r"in the background.*1 of 4.*item 0", re.S))
    screenshots(lab, "background")
    address = lab.page.url
    lab.page.goto("about:blank")  # the notebook was not saved with any output
    release(lab, "background-1")
    lab.page.goto(address)
    expect(cell_output(lab, 1)).to_contain_text(re.compile("item 0.*item 1", re.S))
    release(lab, "background-2")
    release(lab, "background-3")
    expect(cell_output(lab, 1)).to_contain_text(re.compile("item 0.*item 1.*item 2.*item 3.*Finished", re.S))
    expect(lab.page.locator(".jp-toast-message")).to_contain_text(re.compile(r"cell \[\d+\] has finished"))


def test_the_bar_and_the_inline_monitor_go_on_after_a_reload(new_lab):
    lab = new_lab
    start(lab, "reloaded.ipynb", "%monitor", waiting_loop("reloaded"))
    lab.run(2)
    expect(cell_output(lab, 2)).to_contain_text("0 of 3 items")
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    lab.page.reload()
    expect(cell_output(lab, 2)).to_contain_text("0 of 3 items")
    release(lab, "reloaded")
    expect(cell_output(lab, 2)).to_contain_text("3 items in")
    expect(cell_output(lab, 1)).to_contain_text("finished")
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    assert "widget-view" not in (lab.server.folder / "reloaded.ipynb").read_text()
