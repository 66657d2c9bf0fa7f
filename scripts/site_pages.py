"""A hook for MkDocs: the README is the site's first page, and that of the tutorials is another."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    home = (ROOT / "README.md").read_text().replace("docs/", "").replace("binder/README.md", "tutorials.md")
    tutorials = re.sub(r"\[[^]]+\]\((\w+\.ipynb)\)", r"`binder/\1`", (ROOT / "binder" / "README.md").read_text())
    for name, content in {"index.md": home, "tutorials.md": tutorials}.items():
        files.append(File.generated(config, name, content=content))
    return files
