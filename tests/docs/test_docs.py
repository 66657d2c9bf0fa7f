"""The manual's examples run, and it agrees with the code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_examples_run_and_print_what_is_shown(new_kernel):
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for code, shown in re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S):
            raised = re.fullmatch(r"(\w+Error): (.*)\n", shown)
            output = new_kernel.run(code, raises=raised and raised[1])
            if raised:
                assert output.message == raised[2], page
            else:
                assert shown in (output.stderr or output.stdout) and (shown or not output.stderr), page
