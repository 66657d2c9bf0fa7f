"""Loops that wait: `io`, `rate`, `await`, and the pauses between tries. `kernel/test_waiting.py` repeats some."""

import itertools

import pytest

from tests.support.serial import compare
from tests.support.server import Server

CLIENTS = """
    import asyncio, threading, httpx
    client = httpx.Client(base_url=URL, trust_env=False)
    def fetch(n, **query): return client.get(f"/{n}", params=query).raise_for_status().text
    pages = [f"/{n}" for n in range(12)]
"""


@pytest.fixture
def server(notebook):
    server = Server()
    notebook.run(f"URL = {server.url!r}")
    notebook.run(CLIENTS)
    yield server
    server.stop()


FORMS = {
    "a loop": "got = []\nfor n in range(12):\n    reply = client.get(f'/{n}?wait=0.1')\n    got.append(reply.text)",
    "a put": "got = []\nfor n in range(12):\n    got.append(client.put(f'/{n}?wait=0.1').text)",
    "a comprehension": "got = [fetch(n, wait=0.1) for n in range(12)]",
    "a generator": "got = list(fetch(n, wait=0.1) for n in range(12))",
    "a call": "def run(k):\n  out = []\n  for n in range(k): out.append(fetch(n, wait=0.1))\n  return out\n"
    "got = run(12)",
    "a counter": "got, n = [], 0\nwhile n < 12:\n    got.append(fetch(n, wait=0.1))\n    n += 1",
    "a column": "import pandas as pd\ngot = pd.Series(range(12)).apply(fetch, wait=0.1).tolist()",
    "rows": "import pandas as pd\nframe = pd.DataFrame({'n': range(12), 's': 'a'})\n"
    "got = frame.apply(lambda row: fetch(row.n, wait=0.1) and f'/{row.n}', axis=1).tolist()",
    "groups": "import pandas as pd\ngroups = pd.Series(range(12)).groupby(lambda n: n)\n"
    "got = groups.apply(lambda group: fetch(group.name, wait=0.1)).tolist()",
    "a decorator": "@pm.parallel(io=6)\ndef run(): return [fetch(n, wait=0.1) for n in range(12)]\ngot = run()",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_runs_in_threads_through_one_client(notebook, server, form):
    assert not notebook.parallel(FORMS[form], "--io 6").stderr
    notebook.run("assert got == pages")
    assert 3 <= server.most <= 6 and len(server.arrivals) == 12


def test_temporaries_output_and_logs_are_each_iterations_own_and_in_order(notebook):
    notebook.run("import logging; log = logging.Logger('own')")
    output = notebook.parallel(
        """
        log.addHandler(logging.StreamHandler())
        total, makers = 0, []
        for n in range(8):
            square = n * n
            time.sleep(0.02 * (8 - n))
            print("thread", square)
            total += square
            print("kernel", total)
            log.warning(n)
            makers.append(lambda: square)
        """,
        "--io 8",
    )
    totals = itertools.accumulate(n * n for n in range(8))
    assert output.stdout == "".join(f"thread {n * n}\nkernel {total}\n" for n, total in enumerate(totals))
    assert output.stderr.split() == list("01234567")
    notebook.run("assert (n, square) == (7, 49) and {make() for make in makers} == {49}")


HELD = {
    "a helper that reads the loop's variable": ("def f(): return time.sleep(0.01) or n", "out.append(f())"),
    "a change after a step has looked": ("", "row = [n]\n    print(row, file=text)\n    row.append(time.sleep(0.01))"),
    "a file that a helper writes": ("def f(to, n): time.sleep(0.02 - n / 500); to.write(str(n))", "f(text, n)"),
    "a generator": (
        "lazy = iter(range(9))\ndef f(n): return time.sleep(0.02 - n / 500) or next(lazy)",
        "out += [f(n)]",
    ),
}


@pytest.mark.parametrize("name", HELD)
def test_what_threads_would_spoil_stays_in_order(notebook, name):
    setup, cell = (
        f"import io; out, text = [], io.StringIO()\n{HELD[name][0]}",
        f"for n in range(8):\n    {HELD[name][1]}",
    )
    notebook.run(f"{setup}\n{cell}\nexpected = out, text.getvalue()\n{setup}")
    notebook.parallel(cell, "--io 8")
    notebook.run("assert (out, text.getvalue()) == expected")


def test_an_input_that_overwrites_its_items_is_refused(notebook):
    notebook.run("def rows(row):\n    for row[0] in range(4): yield row")
    assert "yield copies" in notebook.run("pm.map(sum, rows([0]), io=2)", raises="ParallelError").message


def test_seeded_draws_are_the_serial_ones(notebook):
    notebook.run("import random; rng = random.Random(1); expected = [rng.random() for _ in range(6)]; rng.seed(1)")
    cell = "got = []\nfor _ in range(6):\n    x = rng.random()\n    time.sleep(x / 50)\n    got.append(x)"
    assert not notebook.parallel(cell, "--io 3").stderr
    notebook.run("assert got == expected\ndef draw(n): return time.sleep(0.05 * (n == 0)) or rng.random()")
    notebook.parallel("rng.seed(1)\ngot = [draw(n) for n in range(6)]", "--io 3")
    notebook.run("assert got == expected")


AWAITS = {
    "httpx": ("session = httpx.AsyncClient(trust_env=False)", "got.append((await session.get(url)).text)", "aclose"),
    "aiohttp": (
        "import aiohttp\nasync def make(): return aiohttp.ClientSession()\nsession = await make()",
        "async with session.get(url) as reply:\n        got.append(await reply.text())",
        "close",
    ),
    "a stream": (
        "session = httpx.AsyncClient(trust_env=False)",
        "async with session.stream('GET', url) as reply:\n"
        "        async for line in reply.aiter_lines(): got.append(line)",
        "aclose",
    ),
}


@pytest.mark.parametrize("name", AWAITS)
def test_a_body_awaits_through_a_client_that_an_earlier_cell_has_used(notebook, server, name):
    setup, body, close = AWAITS[name]
    notebook.run(f"{setup}\nawait session.get(URL)")
    cell = f"got = []\nfor n in range(12):\n    url = f'{{URL}}/{{n}}?wait=0.1'\n    {body}"
    assert not notebook.parallel(cell, "--io 6").stderr
    notebook.run(f"assert got == pages\nawait session.get(URL)\nawait session.{close}()")
    assert 3 <= server.most <= 6


def test_the_rest_of_a_cell_and_its_ordered_statements_may_await_too(notebook, server):
    cell = """
        async def add(a, b): return await asyncio.sleep(0, a + b)
        text = ""
        async with httpx.AsyncClient(base_url=URL, trust_env=False) as session:
            got = [(await session.get(f"/{n}?wait=0.1")).text for n in range(12)]
            for page in got:
                text = await add(text, await add(page, " "))
        await add(1, 2)
    """
    assert notebook.parallel(cell, "--io 6").value == "3" and server.most >= 3
    notebook.run("assert got == pages == text.split() and session.is_closed")
    assert notebook.parallel(cell, "--io 6 --serial").value == "3"
    assert notebook.parallel(cell).value == "3"


def test_a_thousand_coroutines_are_in_flight_at_once(notebook):
    notebook.run(
        "import asyncio; barrier = asyncio.Barrier(1000)\nasync def meet(n): return await barrier.wait() * 0 + n"
    )
    notebook.run("""
        for fn in (meet, lambda n: meet(n)):
            assert pm.map(fn, range(2000), io=1000, timeout=60) == list(range(2000))
        assert list(pm.imap(asyncio.sleep, [0.01, 0], "ab", io=2)) == ["a", "b"]
        assert pm.map(asyncio.sleep, [0], "a", io=2, serial=True) == ["a"]
    """)
    assert "io=N" in notebook.run("pm.map(meet, [1])", raises="CannotSend").message


@pytest.mark.parametrize("options", ["io=8", "workers=2", "serial=True"])
def test_a_rate_spaces_every_try(notebook, options):
    notebook.run(f"""
        def start(n):
            with open("starts", "a") as file: print(time.monotonic(), file=file)
            assert n != 3
        pm.map(start, range(10), rate="20/s", retries=1, errors="continue", progress=False, {options})
        times = sorted(map(float, open("starts")))
        assert len(times) == 11 and times[-1] - times[0] > 0.4, times
    """)


def test_a_loop_that_only_prepares_is_not_paced(notebook, server):
    notebook.parallel(
        "names = [f'{n}' for n in range(5000)]\ngot = [fetch(n) for n in names[:6]]", "--io 4 --rate 20/s"
    )
    assert server.arrivals[-1][1] - server.arrivals[0][1] > 0.2


GETTERS = {
    "httpx": "def get(url): return client.get(url).raise_for_status().text",
    "requests": "import requests; session = requests.Session(); session.trust_env = False\n"
    "def get(url): reply = session.get(url); reply.raise_for_status(); return reply.text",
    "urllib": "from urllib.request import *\n"
    "def get(url): return build_opener(ProxyHandler({})).open(url).read().decode()",
    "aiohttp": "import aiohttp\nasync def get(url):\n"
    "  async with aiohttp.request('GET', url, raise_for_status=True) as reply: return await reply.text()",
    "a client of an API": "def get(url):\n  try: return client.get(url).raise_for_status().text\n"
    "  except Exception as error: raise RuntimeError('busy') from error",
}


@pytest.mark.parametrize(("library", "after"), [*((name, "0.8") for name in GETTERS), ("httpx", "date")])
def test_retry_after_pauses_every_item(notebook, server, library, after):
    notebook.run(GETTERS[library])
    notebook.run(f"urls = [f'{{URL}}/{{n}}?wait=0.05&after={after}&refusals={{int(n == 3)}}' for n in range(12)]")
    notebook.run("assert pm.map(get, urls, io=3, retries=1) == pages")
    refused, again = server.times("/3")
    assert again - refused > 0.8 and not [at for _, at in server.arrivals if refused + 0.4 < at < refused + 0.8]


@pytest.mark.parametrize("options", ["io=2", "workers=2"])
def test_tries_back_off_after_a_servers_error(notebook, server, options):
    notebook.run(GETTERS["requests"])
    notebook.run(f"assert pm.map(get, [URL + '/a?refusals=2&status=503'], retries=2, {options}) == ['/a']")
    first, second, third = server.times("/a")
    assert second - first > 0.37 and third - second > 0.75


def test_a_pause_of_hours_stops_the_job(notebook, server):
    cell = "pm.map(lambda n: fetch(n, refusals=1, after=86400), range(9), io=1, retries=3, errors='continue')"
    assert "asks for a pause of" in notebook.run(cell, raises="HTTPStatusError").traceback and len(server.arrivals) == 1
    assert "resume once more" in notebook.run("pm.last_job().resume()", raises="ParallelError").message
    assert len(server.arrivals) == 1
    notebook.run("pm.last_job().resume()", raises="HTTPStatusError")


def test_a_resume_waits_for_a_pause_that_is_still_due(notebook, server):
    notebook.run("pm.map(lambda n: fetch(n, refusals=1, after=1), [7], io=1)", raises="HTTPStatusError")
    notebook.run("pm.last_job().resume()")
    (_, refused), (_, again) = server.arrivals
    assert again - refused > 0.9


PAID = """
    import asyncio, signal, threading
    calls, broken = [], {5}
    def paid(n):
        calls.append(n)
        if n in broken:
            broken.clear()
            time.sleep(0.05)
            stop()
        time.sleep(0.4 if n in (6, 7) else 0.01)
        return -n
"""


@pytest.mark.parametrize("pause", [0, 0.6])
@pytest.mark.parametrize("cell", ["out += [paid(n)]", "k += 1\n    out += [paid(k - 1)]"])
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "ZeroDivisionError"])
def test_calls_that_end_after_a_stop_are_not_made_again(notebook, error, cell, pause):
    notebook.run(PAID)
    stop = "1 / 0" if error == "ZeroDivisionError" else "signal.pthread_kill(threading.main_thread().ident, 2)"
    notebook.run(f"stop = lambda: {stop}")
    notebook.parallel(f"out, k = [], 0\nfor n in range(30):\n    {cell}", "--io 3", raises=error)
    notebook.run(f"assert len(out) <= 6; time.sleep({pause}); pm.last_job().resume()")
    expected = sorted([*range(30), *[5] * (error == "ZeroDivisionError")])
    notebook.run(f"assert out == [-n for n in range(30)] and sorted(calls) == {expected}, calls")


def test_a_map_has_the_results_that_came_after_its_failure(notebook):
    notebook.run(PAID + "    stop = lambda: 1 / 0")
    notebook.run("pm.map(paid, range(8), io=8)", raises="ZeroDivisionError")
    notebook.run("time.sleep(0.7); assert pm.last_job().results == {n: -n for n in range(8) if n != 5}")


@pytest.mark.parametrize("wait", ["def f(n): threading.Event().wait(n)", "async def f(n): await asyncio.sleep(n)"])
def test_a_call_past_its_timeout_is_named_with_its_line_and_its_place_is_filled(notebook, wait):
    notebook.run(f"import asyncio, threading\n{wait}")
    notebook.run("""
        got = pm.map(f, [20, 20, 0, 0], io=2, timeout=0.3, errors="continue")
        assert got[2:] == [None, None] and isinstance(got[1].error, pm.ItemTimeout)
        assert "item 1 (20)" in str(got[1].error) and "def f(n)" in str(got[1].error), got[1].error
    """)


def test_a_stream_reads_an_endless_input_only_so_far_and_leaves_no_thread(notebook):
    notebook.run("""
        import itertools, threading
        before, source = set(threading.enumerate()), itertools.count()
        stream = pm.imap(abs, source, io=4, window=8)
        assert list(itertools.islice(stream, 100)) == list(range(100)) and next(source) <= 109
        del stream
        for thread in set(threading.enumerate()) - before:
            thread.join(10)
            assert not thread.is_alive()
    """)


BAD = ["--io 0", "--io 1000000", "--io 2 --gpus all", "--io 2 --pool os", "--io 2 --seed 1", "--io 2 --private os"]
BAD += ["--rate 5", "--rate 0/s", "--rate 5/fortnight", "--rate=-1/s", "--rate 10/m"]


@pytest.mark.parametrize("options", BAD)
def test_bad_options_are_refused_by_name(notebook, options):
    message = notebook.parallel("for n in range(2): pass", options, raises="UsageError").message
    assert all(word.partition("=")[0] in message for word in options.split() if word.startswith("--"))


def test_what_a_call_leaves_on_a_shared_object_is_read_in_order(notebook):
    notebook.run("""
        class Jar(dict):
            def set(self, key, value): self[key] = value
        class Model:
            def ask(self, n):
                self.last = n
                time.sleep(0.01)
        jar, model = Jar(), Model()
        def sent(): return time.sleep(0.01) or jar["n"]
    """)
    for body in ("jar.set('n', n)\n    out.append(sent())", "model.ask(n)\n    out.append(model.last)"):
        notebook.run(f"%%parallel --io 8\nout = []\nfor n in range(8):\n    {body}")
        notebook.run("assert out == list(range(8))")


def test_open_is_as_it_was_after_the_calls_have_been_watched(notebook):
    notebook.run("usual = open\ndef save(n):\n    with open('scratch.json', 'w') as file: file.write(str(n))")
    notebook.run("%%parallel --io 4\nfor n in range(4): save(n)\nassert open('scratch.json').read() == '3'")
    notebook.run(
        "import builtins, io\nassert open is usual and builtins.open is io.open and type(io.open) is type(len)"
    )


def test_skipped_items_do_not_use_up_the_rate(notebook):
    body = "if n % 1500: continue\n    out.append(time.time())"
    notebook.run(f"%%parallel --io 4 --rate 4/s\nout = []\nfor n in range(1501):\n    {body}")
    notebook.run("assert len(out) == 2 and out[1] - out[0] > 0.24")


def test_all_calls_are_in_flight_under_a_short_outer_loop_and_inside_a_call(notebook):
    notebook.run("""
        import asyncio, threading
        barrier, gate = threading.Barrier(6, timeout=20), asyncio.Barrier(6)
        async def meet(n): return await asyncio.wait_for(gate.wait(), 20) * 0 + n
    """)
    body = "for n in range(6):\n        out.append(barrier.wait() * 0 + n)"
    notebook.run(f"%%parallel --io 6\nout = []\nfor model in 'ab':\n    {body}")
    notebook.run("%%parallel --io 6\nmore = tuple([await meet(n) for n in range(6)]).count(3)")
    notebook.run("assert out == [*range(6)] * 2 and more == 1 and 'the_awaited_values' not in dir()")
    assert "do not reach them" in notebook.run("%%parallel --io 2\nout = await asyncio.gather(asyncio.sleep(0))").stderr


UNEVEN = """
    import asyncio, threading, pandas as pd
    from pathlib import Path
    LOG, rows, lock = Path("log"), pd.DataFrame(columns=["n"]), threading.Lock()
    def ask(n): return time.sleep(0.03 * ((7 - n) % 3)) or n
    async def ask_async(n): return await asyncio.sleep(0.03 * ((7 - n) % 3), n)
    def append(n, is_first=False):
        with open(LOG, "a") as file: file.write("header " * is_first + f"{n} ")
    def if_missing(n): append(n, not os.path.exists(LOG))
    def if_empty(n): append(n, not LOG.exists() or LOG.stat().st_size == 0)
    def at_start(n):
        with open(LOG, "a") as file: file.write("header " * (file.tell() == 0) + f"{n} ")
    def afresh(n): append(n) if n else LOG.write_text("header ")
    def locked(n):
        with lock: append(n)
    def own(n):
        with open(f"{n}.txt", "a") as file: file.write("header " * (file.tell() == 0))
        append(Path(f"{n}.txt").read_text())
    def add_row(n): rows.loc[len(rows)] = [n]
    def add_counted(n):
        count = len(rows)
        rows.at[count, "n"] = n + count
"""


@pytest.mark.parametrize(
    "body",
    [f"{helper}(ask(n))" for helper in ("if_missing", "if_empty", "at_start", "locked", "add_row", "add_counted")]
    + [f"{helper}(await ask_async(n))" for helper in ("append", "at_start", "afresh", "own")],
)
def test_a_helper_adds_to_a_file_or_a_dataframe_in_order(notebook, body):
    compare(notebook, UNEVEN, f"for n in range(8): {body}", "rows.n.tolist()", "--io 4")


@pytest.mark.parametrize(("helper", "told"), [("if_missing", "not in turn"), ("add_row", "may be in the wrong order")])
def test_tasks_that_cannot_keep_the_order_are_warned_of(notebook, helper, told):
    notebook.run(UNEVEN)
    assert told in notebook.parallel(f"for n in range(8): {helper}(await ask_async(n))", "--io 4").stderr


def test_calls_do_not_wait_to_append_to_read_a_column_or_to_look_for_a_file_of_their_own(notebook, server):
    notebook.run("""
        import pandas as pd
        rows = pd.DataFrame({"n": range(12), "page": ""})
        def fill(n):
            with open("begun", "a") as file: file.write(".")
            if not os.path.exists(f"{n}.json"): rows.loc[n, "page"] = fetch(rows.loc[n, "n"], wait=0.1)
            with open("log", "a") as file: file.write(".")
    """)
    assert not notebook.parallel("for n in range(12): fill(n)\nassert list(rows.page) == pages", "--io 6").stderr
    assert server.most >= 3


def test_an_ordered_statement_sees_an_object_as_it_was_before_a_later_call_changed_it(notebook):
    cell = "out = []\nfor n in range(6):\n    row = [work(n)]; out.extend(row); grow(row)"
    compare(notebook, "def grow(row): row.append(-1)", cell, "out, row", "--io 3")
