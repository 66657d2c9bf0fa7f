"""The manual's examples run, and print what is shown."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_LOOKING_UP = {"architecture", "benchmarks", "changelog", "differences", "reference", "store", "troubleshooting"}
# A quick example takes a second on a busy machine, and a cell that takes so long says where its time went.
TOO_QUICK_FOR_WORKERS = re.compile(r"%%parallel: .* its loop had ended before the workers had started.*\n")


def test_each_task_opens_with_an_example():
    opening = {page.stem for page in PAGES if "```python" in page.read_text().partition("\n## ")[0]}
    assert opening == {page.stem for page in PAGES} - FOR_LOOKING_UP


def test_each_pages_examples_run_by_themselves_and_print_what_is_shown(new_kernel):
    for page in PAGES:
        examples = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S)
        if any(re.search(r"^%|= %", code, re.M) for code, _ in examples):
            assert examples[0][0].startswith("%load_ext parallel_magics"), page
        new_kernel.run("%reset -f\n__import__('gc').freeze()\n__spec__ = None")  # multiprocessing reads it
        for code, shown in examples:
            raised = re.fullmatch(r"(\w+Error): (.*)\n", shown)
            output = new_kernel.run(code, raises=raised and raised[1])
            if "client.close()" in code and "heartbeat" in output.stderr:  # Dask logs one that its closing has cut
                continue
            if raised:
                assert output.message == raised[2], page
            else:
                said = TOO_QUICK_FOR_WORKERS.sub("", output.stderr)
                assert shown in (said or output.stdout) and (shown or not said), (page, code)
