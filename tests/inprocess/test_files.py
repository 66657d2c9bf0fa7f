"""Files that iterations write end as Python leaves them."""

import pytest

from tests.support.serial import compare

SETUP = """
    import gzip, json, shutil, subprocess, tempfile, numpy as np, pandas as pd
    from pathlib import Path
    from PIL import Image
    KERNEL, out, LOG, config = os.getpid(), Path("out"), "run.log", {"best": "best.json"}
    def slow(i):
        time.sleep(0.05 * (i % 3 == 0))
        assert serial or os.getpid() != KERNEL
        return i * i
    command = [sys.executable, '-S', '-c', 'print(open("in" + "put").read())']
    def peek(): return Path("run.log").read_text()
    def files():
        def read(path): return (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
        return {str(path): read(path) for path in Path().rglob("*") if path.is_file()}
"""
BODIES = {
    "a header, and then rows": 'pd.DataFrame({"n": [slow(i)]}).to_csv("all.csv", mode="a" if i else "w", header=not i)',
    "work under the with": 'with open(LOG, "a") as log:\n    log.write(f"{slow(i)}\\n")',
    "work after the write": 'frame = pd.DataFrame({"n": [i]})\nframe.to_csv(LOG, mode="a")\nslow(len(frame))',
    "a path in a temporary": 'path = out / "last.txt"\nn = slow(i)\npath.write_text(str(n))',
    "a path in a dict": 'n = slow(i)\nwith open(file=config["best"], mode="w") as file: json.dump(n, file)',
    "a path's own open": 'n = slow(i)\nwith (out / "a").open("a") as file: print(n, file=file)',
    "a handle": 'n = slow(i)\nfile = gzip.open("a.gz", "at")\nfile.write(str(n))\nfile.close()',
    "a suffix that is added": 'np.save("latest", slow(i))\nseen.append(int(np.load("latest.npy")))',
    "a helper that reads it": "Path(LOG).write_text(str(slow(i)))\nseen.append(peek())",
    "inner paths": 'n = slow(i)\nfor part in ["a", "b"]:\n    with open(f"{part}.txt", "a") as f: f.write(str(n))',
    "a copy of an item's file": 'Path(f"{i}.txt").write_text(str(slow(i)))\nshutil.copy(f"{i}.txt", "last.txt")',
    "a folder's descriptor": 'Path(f"{i}").write_text(str(slow(i)))\nfd = os.open(out, os.O_RDONLY)\n'
    'os.rename(f"{i}", f"{i % 2}", dst_dir_fd=fd), os.close(fd)',
    "own paths": 'Image.new("L", (2, 2), slow(i)).save(out / f"{i}.png", "PNG")',
    "equal paths": 'with open(os.path.join(out, f"{i % 2}.txt"), "a") as f:\n    n = slow(i)\n    f.write(str(n))',
    "own paths that are equal, and emptied": 'name = f"part{i // 3}"\nnp.save(name, slow(i))',
    "one name, two paths": 'p = f"{i % 2}.npy"\nnp.save(p, slow(i))\np = f"b{i % 2}.npy"\nnp.save(p, i)',
    "an ordered own path": 'seen.append(slow(i))\nnp.save(f"{i}.npy", seen)\nseen.extend(np.load(f"{i}.npy"))',
    "a program's input": 'Path("input").write_text(str(slow(i)))\nseen.append(subprocess.check_output(command))',
    "nowhere": 'with open(os.devnull, "w") as null:\n    slow(i)\n    slow(i)',
}


@pytest.mark.parametrize("name", BODIES)
def test_files_end_as_python_leaves_them_and_the_work_is_in_workers(notebook, name):
    notebook.run(SETUP)
    cell = "seen = []\nfor i in range(7):\n    " + BODIES[name].replace("\n", "\n    ")
    notebook.run(f"os.makedirs('serial/out'), os.makedirs('parallel/out'), os.chdir('serial')\nserial = True\n{cell}")
    notebook.run("expected, serial = (files(), seen), False\nos.chdir('../parallel')")
    assert notebook.parallel(cell).stderr == ""
    notebook.run("assert (files(), seen) == expected, (files(), seen, expected)")


def test_items_that_reuse_a_buffer_may_have_paths_of_their_own(notebook):
    notebook.run(f"{SETUP}\n    def source(buffer=np.zeros(2)): return ((i, buffer.__iadd__(1)) for i in range(5))")
    notebook.parallel("for i, row in source(): np.save(f'{i}', row)")
    notebook.run("assert [np.load(f'{i}.npy')[0] for i in range(5)] == [1, 2, 3, 4, 5]")


@pytest.mark.parametrize(
    "write",
    [
        "open(file='same', mode='w+').close()",
        "__import__('bz2').open('same', 'wt').close()",
        "Path('same').resolve().write_bytes(b'')",
        "pd.Series([i]).to_csv('same')",
        "os.close(os.open(b'./same', os.O_WRONLY | os.O_CREAT | os.O_TRUNC))",
    ],
)
@pytest.mark.parametrize("job", ["pm.map(helper, range(6))", "%%parallel\n[helper(i) for i in range(6)]"])
def test_items_that_empty_one_file_take_turns(notebook, write, job):
    notebook.run(f"""{SETUP}
    def helper(i):
        time.sleep(0.2 * (i == 0))
        {write}
        return time.time(), os.path.getsize("same")
    """)
    notebook.run(job)
    notebook.run("assert _ == sorted(_)")


HELPERS = {
    "an append": "with open('log', 'a') as log: log.write(f'{work(n)} {n};')",
    "a header first": "had = os.path.exists('log'); work(n)\n    with open('log', 'a') as f: f.write(f'{had};')",
    "an overwrite": "Path('old').write_text(str(work(n) + n))",
    "a scratch file": "Path('scratch').write_text(str(n)); work(n); return Path('scratch').read_text()",
    "a scratch file that is removed": "Path('s').write_text(str(n)); work(n); return open('s').read(), os.remove('s')",
    "the file of the item before": "Path(f'{n + 1}').write_text(Path(f'{n}').read_text() + str(work(n)))",
    "a rename": "Path(f'new{n}').write_text(str(work(n) + n)); os.replace(f'new{n}', 'old')",
    "a change in place": "work(n)\n    with open('old', 'r+') as file: file.seek(n % 3); file.write(str(n))",
    "a listing": "work(n); Path('out', f'{n}').touch(); return len(os.listdir('out'))",
    "one folder": "work(n); os.makedirs('made/deep', exist_ok=True); Path('made/deep', f'{n}').touch()",
    "the first free number": "work(n); k = next(k for k in range(99) if not Path(f'r{k}').exists())\n"
    "    os.mkdir(f'r{k}'); Path(f'r{k}', 'n').write_text(str(n))",
    "a number from a listing": "work(n); os.makedirs(f'out/{len(os.listdir(\"out\"))}/{n}', exist_ok=True)",
    "a folder that says it is done": "work(n); had = os.path.isdir(f'g{n // 4}')\n"
    "    os.makedirs(f'g{n // 4}', exist_ok=True); return had",
    "a scratch folder": "os.makedirs('tmp', exist_ok=True); Path('tmp/x').write_text(str(n)); work(n)\n"
    "    return Path('tmp/x').read_text(), __import__('shutil').rmtree('tmp')",
    "a folder that is renamed": "os.makedirs('new'); Path('new/x').write_text(str(work(n) + n))\n"
    "    os.rename('new', f'done{n}')",
    "NumPy": "np.save('best', n); work(n); return int(np.load('best.npy'))",
}
FILES = """
import numpy as np
from pathlib import Path
Path("old").write_text("the user's own"), Path("0").write_text("first"), os.mkdir("out")
def step(n):
    """
LOOP = "out = [step(n) for n in range(10)]"


@pytest.mark.parametrize("name", HELPERS)
def test_files_that_a_helper_shares_end_as_in_python(notebook, name):
    compare(notebook, FILES + HELPERS[name], LOOP, "out")
    compare(notebook, FILES + HELPERS[name], "out = spread(step, range(10))", "out", None)


@pytest.mark.parametrize("name", ["an append", "an overwrite", "a scratch file", "a scratch file that is removed"])
def test_threads_take_turns_at_a_file_too(notebook, name):
    compare(notebook, FILES + HELPERS[name], LOOP, "out", "--io 4")


IN_COMPILED_CODE = {
    "h5py": ("with h5py.File('best', 'w') as file: file['n'] = n", "with h5py.File('best') as file: m = file['n'][()]"),
    "cv2": ("cv2.imwrite('best.png', np.full((1, 1), n, 'u1'))", "m = cv2.imread('best.png').max()"),
    "pyarrow.parquet": (
        "pyarrow.parquet.write_table(pyarrow.table({'n': [n]}), 'best')",
        "m = pyarrow.parquet.read_table('best')['n'][0].as_py()",
    ),
}


@pytest.mark.parametrize("library", IN_COMPILED_CODE)
def test_no_item_loads_the_checkpoint_of_another(notebook, library):
    pytest.importorskip(library)
    save, load = IN_COMPILED_CODE[library]
    compare(notebook, f"import {library}{FILES}{save}\n    work(n)\n    {load}\n    return int(m)", LOOP, "out")


WRITES = (
    "Path('out', f'{n}').write_text('new'); os.mkdir(f'd{n}'); Path(f'old{n}').write_text('new'); os.remove(f'x{n}')"
)
OLD_FILES = "\nfor n in range(12): Path(f'old{n}').write_text('mine'), Path(f'x{n}').write_text('mine too')"


@pytest.mark.parametrize(
    ("last", "cell", "raises"),
    [
        ("return work(n, 0.1)", "for n in range(12):\n    if step(n) == 0: break", None),
        ("return 1 / work(n, 0.1)", "for n in range(12): step(n)", "ZeroDivisionError"),
        (
            "work(n, 0.05); n or getattr(grid, 'fill')(1); return grid.sum()",
            "print([step(n) for n in range(12)])",
            None,
        ),
    ],
    ids=["a break", "an error", "a conflict"],
)
def test_a_try_that_is_thrown_away_leaves_no_file_and_loses_none(notebook, last, cell, raises):
    compare(notebook, f"{FILES}{WRITES}\n    {last}{OLD_FILES}\ngrid = np.zeros(2)", cell, "0", raises=raises)


def test_items_with_paths_of_their_own_stay_in_workers(notebook):
    setup = f"{FILES}Path('out', f'{{n}}').write_text(Path('old').read_text() + str(work(n)))"
    assert compare(notebook, setup, LOOP, "out") == 0


def test_a_conflict_after_a_later_item_has_acted_stops_the_loop_and_says_what_was_done(notebook):
    notebook.run("""
        class Tally: count = 0
        tally = Tally()
        def helper(i):
            if i: os.system("exit 0")
            else: time.sleep(1); setattr(tally, "count", 1)
    """)
    message = notebook.parallel("for i in range(4): helper(i)", "--chunk 1", raises="UnsafeLoop").message
    assert "change `tally`" in message and "has already gone on to run another program" in message


def test_a_file_that_helpers_append_to_is_a_word_in_the_closing_line(notebook, monkeypatch):
    lines = []
    monkeypatch.setattr(
        "parallel_magics.jobs.reporting.progress.Progress._show", lambda _, line, *__: lines.append(line)
    )
    assert notebook.run("pm.map(lambda i: open('same', 'a').close(), range(6))").stderr == ""
    assert lines[-1].endswith("The items took turns at 'same'. A path for each item would be faster.")


def test_caches_locks_scratch_files_and_retries_raise_no_alarm(notebook):
    output = notebook.run(f"""{SETUP}
    import joblib
    cached = joblib.Memory("results", verbose=0).cache(np.sqrt)
    def helper(i):
        cached(i % 2), open("data.lock", "w").close(), open(os.devnull, "w").close()
        pd.Series([i]).to_csv(".cache")
        with tempfile.NamedTemporaryFile() as scratch: open(scratch.name, "w").close()
        again = os.path.exists(f"{{i}}")
        open(f"{{i}}", "w").close()
        assert again
    pm.map(helper, range(6), retries=1)
    """)
    assert output.stderr == ""


def test_a_worker_that_has_gone_on_past_a_failing_ordered_statement_loses_no_file(notebook):
    setup = f"{FILES}os.remove(f'x{{n}}'){OLD_FILES}\nseen = {{n: 0 for n in range(4)}}"
    cell = "for n in range(12):\n    Path(f'new{n}').touch()\n    seen[n] += work(n)\n    step(n)"
    compare(notebook, setup, cell, "seen", raises="KeyError")


def test_what_a_per_worker_factory_writes_belongs_to_no_item(notebook):
    notebook.run("""
        def load():
            with open("loads", "a") as loads: loads.write("x")
            return os.getpid()
        model = pm.per_worker(load)
        pids = set(pm.map(lambda _: time.sleep(0.05) or model(), range(12), workers=2))
        assert open("loads").read() == "x" * len(pids) and os.getpid() not in pids
    """)


def test_threads_that_reach_a_file_in_reverse_order_each_read_their_own(notebook):
    setup = """
        from pathlib import Path
        def step(n):
            time.sleep(0.05 * (2 - n))
            Path('s').write_text(str(n))
            time.sleep(0.2)
            return Path('s').read_text(), os.remove('s')
    """
    for _ in range(3):
        compare(notebook, setup, "out = [step(n) for n in range(3)]", "out", "--io 3")


@pytest.mark.parametrize(
    ("ordered", "later"),
    [
        ('Path(f"{i}.txt").write_text(str(total))', 'with open(f"{i % 9}.txt", "a") as file: file.write("!")'),
        ('Path(f"{i}.txt").write_text(str(total))', "replace(i)"),
        ('Path(f"{i}.txt").write_text(str(total))', "seen.append(contents(i))"),
        ('os.mkdir("tmp"); Path("tmp/x").write_text(str(i))', "__import__('shutil').rmtree('tmp')"),
        ('seen.append(Path(f"{i + 0 * total}.txt").read_text())', "replace(i)"),
        ('with open(f"{i + 0 * total}.txt") as file: seen.append(file.read())', "replace(i)"),
    ],
)
def test_a_worker_does_not_overtake_the_kernel_at_a_file_within_one_iteration(notebook, ordered, later):
    setup = """
        from pathlib import Path
        for i in range(6): Path(f"{i}.txt").write_text("old")
        def replace(n): Path(str(n) + ".t" + "xt").write_text("new")
        def contents(n): return Path(str(n) + ".t" + "xt").read_text()
    """
    cell = f"total, seen = 0, []\nfor i in range(6):\n    total += work(i)\n    {ordered}\n    {later}"
    compare(notebook, setup, cell, "seen")


def test_a_worker_may_use_other_files_after_an_ordered_write(notebook):
    body = 'total += 1 + len(seen); Path(f"sum{i}.txt").write_text(str(total)); seen.append(0)\n'
    cell = f'total, seen = 0, []\nfor i in range(6):\n    {body}    Path(f"{{i}}.out").write_text(str(work(i)))'
    assert compare(notebook, "from pathlib import Path", cell, "total") == 0


def test_items_that_make_a_missing_folder_do_not_take_turns(notebook):
    helper = "if not os.path.exists(f'g{n // 5}'):\n        os.makedirs(f'g{n // 5}', exist_ok=True)\n"
    notebook.run(f"{FILES}{helper}    time.sleep(0.02); Path(f'g{{n // 5}}', f'{{n}}').touch()")
    notebook.run(f"%%parallel -n 2\n{LOOP}")
    notebook.run("assert not pm.last_job().consumer.loop.lessons.shared_paths")


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("Path('link').read_text()", "os.remove('link'), os.symlink('0', 'link')"),
        ("[each.stat().st_size for each in os.scandir('out')]", "Path('out/a').write_text('longer')"),
    ],
)
def test_a_kept_item_runs_again_when_a_link_or_a_listed_file_has_changed(notebook, read, change):
    notebook.run(f"{FILES}return {read}\nos.symlink('old', 'link'), Path('out/a').touch()")
    for _ in range(2):
        notebook.parallel(LOOP, "--keep store")
        notebook.run(f"assert out == [step(0)] * 10\n{change}")


def test_a_handler_that_an_item_adds_takes_nothing_from_the_notebooks_own(notebook):
    setup = """
        import logging
        log = logging.getLogger("runs")
        log.setLevel("INFO"), log.handlers.clear(), log.addHandler(logging.FileHandler("all.log"))
        def step(n):
            log.addHandler(own := logging.FileHandler(f"{n}.log"))
            log.info("run %d", work(n))
            log.removeHandler(own), own.close()
    """
    assert compare(notebook, setup, LOOP, "out") == 0


def test_rows_are_written_once_by_a_helper_that_also_counts_them(notebook):
    setup = """
        import sqlite3
        done = []
        def step(n):
            with sqlite3.connect("rows.db") as db:
                db.execute("create table if not exists rows(n)"), db.execute("insert into rows values(?)", (work(n),))
                db.commit()
            db.close()
            done.append(n)
            return len(done)
    """
    compare(notebook, setup, LOOP, "out, sqlite3.connect('rows.db').execute('select * from rows').fetchall()")


def test_a_worker_does_not_touch_a_file_while_an_ordered_statement_uses_it(notebook):
    setup = """
        def through_file(n, total):
            with open("scratch", "w") as file: time.sleep(0.1 * (total is not None)), file.write(str(n))
            with open("scratch") as file: return int(file.read())
        def step(n): return work(n, 0.05 * (n == 1) + 0.002), n == 1 and through_file(n, None)
    """
    cell = "total = 0\nfor n in range(4):\n    last = step(n)\n    total += through_file(n + 5, total)"
    compare(notebook, setup, cell, "total")


def test_kept_items_append_again_to_a_log_that_the_cell_has_begun_anew(notebook):
    notebook.run(f"{FILES}with open('log', 'a') as log: log.write(f'{{n}};')")
    for _ in range(2):
        notebook.parallel(f"Path('log').write_text('header;')\n{LOOP}", "--keep store")
        notebook.run("assert Path('log').read_text() == 'header;0;1;2;3;4;5;6;7;8;9;'")
