"""The manual's examples run, and it agrees with the code."""

import re
from pathlib import Path

import parallel_magics as pm
from parallel_magics.options import FLAGS, LOOP_FLAGS

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs" / "reference.md").read_text()


def option_rows():
    for keyword, flag in (FLAGS | LOOP_FLAGS).items():
        spelt = keyword if flag.value else f"{keyword}={keyword != 'progress'}"
        magic = f"{flag.name} {flag.value or ''}".strip()
        yield f"| `{magic}` | {f'`{spelt}`' if keyword in FLAGS else ''} | {flag.help} |"


def test_the_reference_has_every_option_and_public_name():
    assert "\n".join(option_rows()) in REFERENCE
    assert set(re.findall(r"^\| `pm\.(\w+)", REFERENCE, re.M)) == set(pm.__all__)


def test_the_examples_run_and_print_what_is_shown(new_kernel):
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for code, shown in re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S):
            output = new_kernel.run(code)
            assert shown in (output.stderr or output.stdout) and (shown or not output.stderr), page
