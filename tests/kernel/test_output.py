"""What a cell shows while its items run elsewhere."""

import itertools
import re


def test_output_of_every_kind_comes_in_iteration_order(kernel):
    kernel.run("import ctypes, subprocess")
    output = kernel.parallel("""
        total = 0
        for i in range(3):
            time.sleep(0.3 * (i == 0))
            print(f"p{i}", end=" ")
            ctypes.CDLL(None).printf(b"c%d ", i)
            total += i
            print(f"k{total}", end=" ")
            subprocess.run(["printf", f"s{i} "])
            display(i * 11)
    """)
    assert "".join(output.order) == "p0 c0 k0 s0 0p1 c1 k1 s1 11p2 c2 k3 s2 22"


def test_a_map_prints_in_input_order(kernel):
    output = kernel.run("pm.map(lambda i: (time.sleep(0.2 * (i == 0)), print(i)), range(3000), progress=False);")
    assert output.stdout.split() == [str(i) for i in range(3000)]


def test_the_earliest_iteration_prints_live(kernel, tmp_path):
    body = """
        for i in range(2):
            print("waiting", i)
            while not os.path.exists("seen"): time.sleep(0.01)
    """
    output = kernel.parallel(body, on_stdout=lambda _: (tmp_path / "seen").touch())
    assert output.stdout == "waiting 0\nwaiting 1\n"


def test_rich_displays_and_figures_arrive(kernel):
    kernel.run("import matplotlib.pyplot as plt, pandas as pd\nfrom IPython.display import display as show")
    output = kernel.parallel("""
        for i in range(2):
            show(pd.DataFrame({"n": [i]}))
            plt.figure(figsize=(1 + i, 1))
            plt.plot([0, i])
            if i == 0: plt.show()
    """)
    kinds = [sorted(data.keys() - {"text/plain"}) for data in output.displays]
    assert kinds == [["text/html"], ["image/png"]] * 2 and "200x100" in output.displays[3]["text/plain"]


def test_figures_that_are_left_open_all_arrive(kernel):
    kernel.run("import matplotlib.pyplot as plt")
    assert len(kernel.parallel("for i in range(6):\n  plt.subplots(2, 2)").displays) == 6
    output = kernel.run("pm.map(lambda i: plt.plot([0, i]) and None, range(2), progress=False);")
    assert len(output.displays) == 2 and output.stderr.count("a figure in its worker") == 1


def test_warnings_and_logs_go_through_the_kernels_filters_and_handlers(new_kernel):
    output = new_kernel.run("""
        import logging, warnings
        logging.basicConfig(filename="log", level="INFO", format="%(name)s %(message)s")
        warnings.filterwarnings("ignore", "hidden")
        def work(i):
            warnings.warn("shown"); warnings.warn("hidden")
            logging.getLogger("job").info("item %d", i); logging.debug("too fine")
        pm.map(work, range(6), chunk=1)
        assert open("log").read().splitlines() == [f"job item {i}" for i in range(6)]
    """)
    assert output.stderr.count("UserWarning: shown") == 1 and "UserWarning: hidden" not in output.stderr


def test_a_flood_is_cut_with_a_note(kernel):
    output = kernel.run("assert len(pm.map(lambda i: print('x' * 999), range(5000), progress=False)) == 5000")
    assert len(output.stdout) == 2_000_000 and output.stderr.count("Output was cut at item 2000") == 1


def test_progress_counts_finished_items_and_ends_as_one_line(kernel):
    output = kernel.run("def nap(_): time.sleep(0.1)\npm.map(nap, range(30), workers=2);")
    assert any(re.search(r"nap: \d+ of 30 items, [\d.]+/s, [\d.]+ s left", u["text/plain"]) for u in output.updates)
    assert "<progress" in output.updates[0]["text/html"]
    [final] = output.displays
    assert re.fullmatch(r"nap: 30 items in [\d.]+ s on 2 workers \(.*\)\.", final["text/plain"])
    assert "<progress" not in final["text/html"]
    assert kernel.run("pm.map(nap, range(12), workers=2, progress=False);").displays == []
    assert kernel.run("pm.map(abs, range(12), workers=2);").displays == []


def test_an_estimate_gives_way_to_the_time_spent_while_one_item_holds_the_job_up(kernel):
    output = kernel.run("pm.map(lambda i: time.sleep(3 * (i == 99)), range(100), workers=2, chunk=1);")
    waiting = [each["text/plain"] for each in output.updates if "99 of" in each["text/plain"]]
    assert re.fullmatch(r"<lambda>: 99 of 100 items, [\d.]+/s, [\d.]+ s", waiting[-1])


def test_the_summary_says_when_copying_took_more_than_the_workers_saved(kernel):
    output = kernel.run("""
        class Bulky:
            def __reduce__(self): return time.sleep(0.3) or int, ()
        pm.map(abs, (Bulky() for _ in range(5)), workers=2);
    """)
    assert "more than the workers saved: pass paths" in output.displays[0]["text/plain"]


def test_a_resumed_jobs_summary_times_the_items_of_that_run(kernel):
    kernel.run("def nap(i): return 1 / (i < 2)\npm.map(nap, range(3), workers=1, chunk=1)", raises="ZeroDivisionError")
    output = kernel.run("def nap(i): time.sleep(0.8)\npm.last_job().resume();")
    assert output.displays[0]["text/plain"].startswith("nap: 3 items, the last 1 in ")


def test_a_label_stays_text(kernel):
    output = kernel.run("f = lambda _: time.sleep(0.7)\nf.__name__ = '<img src=x>'\npm.map(f, [0]);")
    assert "&lt;img src=x&gt;" in output.displays[0]["text/html"]


def test_the_summary_says_that_random_numbers_are_not_the_serial_ones(kernel):
    output = kernel.run("%%parallel\nimport random\nfor _ in range(2): random.random()")
    assert "not the serial ones" in output.displays[0]["text/plain"]


def test_a_tqdm_bar_counts_finished_iterations_and_replaces_ours(kernel):
    kernel.run("import io, tqdm\nbar, counts = tqdm.tqdm(range(8), file=io.StringIO()), []")
    output = kernel.run("%%parallel -n 2\nfor i, x in enumerate(bar):\n  time.sleep(0.2)\n  counts.append(bar.n)")
    kernel.run("assert bar.n == 8 and counts[0] < 8, counts")
    assert output.displays == []


def test_a_traceback_has_the_cells_lines_and_the_item_and_none_of_ours(kernel):
    kernel.run("def share(name):\n    return 1 / len(name.strip('x'))")
    for code in ("pm.map(share, ['a', 'xx'])", "%%parallel\n\n\nfor n in ['a', 'xx']:\n    y = share(n)"):
        traceback = kernel.run(code, raises="ZeroDivisionError").traceback
        assert "----> 2     return 1 / len(name.strip('x'))" in traceback and "item 1 ('xx')" in traceback
        assert "parallel_magics" not in traceback
    assert "----> 5     y = share(n)" in traceback


def test_a_loops_failure_is_told_while_earlier_iterations_finish(kernel):
    output = kernel.parallel("for i in range(2):\n  time.sleep(2 - 2 * i)\n  1 / (1 - i)", raises="ZeroDivisionError")
    assert "ZeroDivisionError: division by zero, in item 1" in output.stderr


def test_input_in_a_worker_says_what_to_do(kernel):
    assert "beforehand" in kernel.parallel("for i in range(2): input()", raises="ParallelError").message


def test_prints_and_warnings_of_different_items_come_in_their_order(kernel):
    kernel.run("import warnings\ndef work(n): print(n), warnings.warn(f'w{n}')")
    streams = []
    kernel.client.execute("pm.map(work, range(4), workers=2, progress=False)")
    while (message := kernel.client.get_iopub_msg(timeout=120))["msg_type"] != "execute_result":
        streams += [message["content"]["name"]] if message["msg_type"] == "stream" else []
    assert [name for name, _ in itertools.groupby(streams)] == ["stdout", "stderr"] * 4


def test_a_warning_from_both_the_kernel_and_workers_is_shown_once_in_each_cell(new_kernel):
    new_kernel.run(
        "import warnings\ndef survey(): return [time.sleep(0.02) or warnings.warn('same') for _ in range(40)]"
    )
    for _ in range(2):
        assert new_kernel.run("%%parallel -n 2\nsurvey(), survey();").stderr.count("UserWarning: same") == 1
