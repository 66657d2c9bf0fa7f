"""A library is told from the user's own code by its metadata, wherever it is installed."""

import json
import os
import sys

import pytest

import parallel_magics
from parallel_magics.transfer.origin import is_library_file


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def install(folder, name, files):
    """Leave what `pip install --target` leaves."""
    info = f"{name}-1.0.dist-info"
    files = files | {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"}
    write(folder, files | {f"{info}/RECORD": "".join(f"{file},,\r\n" for file in [*files, "../../bin/tool.py"])})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "libs").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    return folder


def test_only_what_was_installed_belongs_to_a_library(folder):
    install(folder, "far", {"far/__init__.py": "", "far/inner/deep.py": "", "single.py": "", "space/theirs.py": ""})
    write(folder, {"mine.py": "", "farther/__init__.py": "", "space/mine.py": ""})
    theirs = ["far/__init__.py", "far/inner/deep.py", "single.py", "space/theirs.py", "far", "far/", "single.py/"]
    paths = [*theirs, "mine.py", "farther/__init__.py", "farther", "space/mine.py", ""]
    assert [path for path in paths if is_library_file(os.path.join(folder, *path.split("/")))] == theirs


def test_a_library_that_is_installed_later_is_found(folder):
    install(folder, "first", {"first.py": ""})
    os.utime(folder, (0, 0))  # the two installs must not fall in one tick of the file system's clock
    assert is_library_file(str(folder / "first.py"))
    install(folder, "second", {"second.py": ""})
    assert is_library_file(str(folder / "second.py"))


def test_an_editable_install_stays_the_users_own(folder):
    link = json.dumps({"url": folder.as_uri(), "dir_info": {"editable": True}})
    about = {"mine-1.0.dist-info/direct_url.json": link, "mine-1.0.dist-info/top_level.txt": "mine\n"}
    install(folder, "mine", {"__editable__.mine-1.0.pth": str(folder), **about})
    sources = {"mine.egg-info/PKG-INFO": "Name: mine\n", "mine.egg-info/SOURCES.txt": "mine/__init__.py\n"}
    write(folder, {"mine/__init__.py": "", **sources})
    assert not is_library_file(str(folder / "mine" / "__init__.py"))


def test_damaged_metadata_hides_no_other_library(folder):
    install(folder, "sound", {"sound.py": ""})
    write(folder, {"empty-1.dist-info/METADATA": "", "garbled-1.dist-info/METADATA": "", "mine.py": ""})
    (folder / "garbled-1.dist-info" / "RECORD").write_bytes(b"\xff\xfe")
    assert is_library_file(str(folder / "sound.py")) and not is_library_file(str(folder / "mine.py"))


def test_workers_get_the_data_of_the_users_module_and_not_a_librarys(notebook, folder):
    source = "RATE = 1\ndef rate(): return RATE\n"
    install(folder, "targeted", {"targeted.py": source})
    write(folder, {"beside.py": source})
    notebook.run(f"""
        import beside, targeted
        for module in (beside, targeted):
            vars(module)["RA" + "TE"] = 2
        found = pm.map(lambda _: (beside.rate(), targeted.rate(), pm.__file__), range(2), workers=2)
        del sys.modules["beside"], sys.modules["targeted"]
        assert found == [(2, 1, {parallel_magics.__file__!r})] * 2, found
    """)
