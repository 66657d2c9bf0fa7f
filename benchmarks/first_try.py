"""Puts `%%parallel` on the unchanged cells in `cells/`, which were written with no knowledge of the planner.

It exits with 1 if any gives another answer or output than plain Python's, with no message.
Arguments choose the cells whose titles hold them.
"""

import re
import sys
from pathlib import Path

from kernel import kernel

JUDGE = """
import threadpoolctl
threadpoolctl.threadpool_limits(1)

def plain(value):
    if isinstance(value, (pd.DataFrame, pd.Series)):
        return plain([str(value.dtypes), [axis.tolist() for axis in value.axes], value.to_numpy()])
    if isinstance(value, np.ndarray):
        return plain([str(value.dtype), value.tolist()]) if value.dtype == object else (value.shape, value.tobytes())
    if isinstance(value, (list, tuple, dict)):
        return [plain(part) for part in (value.items() if isinstance(value, dict) else value)]
    return repr(value)

get_ipython().judge = lambda value: __import__("hashlib").sha1(repr(plain(value)).encode()).hexdigest()
pm.map(lambda _: __import__("sklearn.ensemble") and 0, range(2), workers=2, chunk=1)
"""


def cells():
    for path in sorted(Path(__file__).with_name("cells").glob("*.cells")):
        for entry in re.split(r"^=== ", path.read_text(), flags=re.M)[1:]:
            title, _, rest = entry.partition("\n")
            yield f"{path.stem}: {title}", *(part.strip("\n") for part in re.split(r"^---\n", rest, flags=re.M))


def run(notebook, setup, cell, answer):
    """Returns the seconds, the answer with the printed text, the messages, and whether there was a job."""
    notebook.run("__import__('os').chdir(__import__('tempfile').mkdtemp(dir='.'))")
    notebook.run(setup)
    notebook.run("get_ipython().job = pm.last_job()")
    seconds = notebook.run(cell)
    printed, told = notebook.stdout, notebook.stderr
    has_job = notebook.value("get_ipython().job is not pm.last_job()")
    return seconds, (notebook.value(f"get_ipython().judge({answer})"), printed), told, has_job


def main():
    print("| Cell | Plain, s | `%%parallel`, s | Speed-up | Answer | Message |\n|---|---|---|---|---|---|")
    faster = wrong = total = 0
    for title, setup, cell, answer in cells():
        if sys.argv[1:] and not any(word in title for word in sys.argv[1:]):
            continue
        with kernel() as notebook:
            notebook.run(JUDGE)
            plain, expected, usual, _ = run(notebook, setup, cell, answer)
            seconds, got, told, has_job = run(notebook, setup, f"%%parallel -n 2\n{cell}", answer)
        message = "" if told == usual else " ".join(told.split())
        verdict = "serial" if got == expected else "OTHER"
        print(f"| {title} | {plain:.2f} | {seconds:.2f} | {plain / seconds:.2f} | {verdict} | {message} |", flush=True)
        total, faster = total + 1, faster + (has_job and plain / seconds > 1.2)
        wrong += got != expected and not message
    print(f"\n{faster} of {total} used the workers and were over 1.2 times as fast.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
