"""Files that iterations write end as Python leaves them, or the job names the file."""

import pytest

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
def test_items_that_empty_one_file_are_left_to_the_kernel(notebook, write, job):
    notebook.run(f"{SETUP}\n    def helper(i): time.sleep(0.2 * (i == 0)); {write}; return os.getpid()")
    assert notebook.run(job).value == notebook.run("[os.getpid()] * 6").value


def test_a_shown_write_to_a_path_from_a_helper_counts_though_c_code_opens_it(notebook):
    notebook.run("""
        import types
        writer = types.SimpleNamespace(imwrite=lambda path: time.sleep(0.1) or os.getpid())
        def name(i): return f'{i % 2}.png'
    """)
    notebook.parallel("pids = [writer.imwrite(name(i)) for i in range(8)]")
    notebook.run("assert pids[-1] == os.getpid()")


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
    assert lines[-1].endswith("Several items wrote to 'same', in no fixed order.")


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
