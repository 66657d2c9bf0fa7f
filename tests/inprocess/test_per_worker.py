"""A `per_worker` object follows what its factory reads, in the kernel and in workers alike."""

import pytest

JOB = "got = {*pm.map(lambda _: use(), range(3), workers=1), use()}"


def test_a_relative_path_follows_the_current_folder(notebook):
    notebook.run("""
        for name in "xy":
            os.mkdir(name)
            with open(f"{name}/value", "w") as file: file.write(name)
        use = pm.per_worker(lambda: open("value").read())
        os.chdir("x")
    """)
    notebook.run(f"{JOB}\nassert got == {{'x'}}\nos.chdir('../y')\nassert use() == 'y'\n{JOB}\nassert got == {{'y'}}")


@pytest.mark.parametrize("read", ["open('value').read()", "os.environ['TEST_VALUE']", "value"])
def test_an_object_follows_what_another_factory_reads_for_it(notebook, read):
    notebook.run(f"""
        raw = pm.per_worker(lambda: {read})
        model = pm.per_worker(lambda: raw().upper())
        def use(): return raw(), model()
    """)
    for text in ("old", "newer"):
        notebook.run(f"value = os.environ['TEST_VALUE'] = {text!r}\nwith open('value', 'w') as file: file.write(value)")
        notebook.run(f"{JOB}\nassert got == {{(value, value.upper())}}, got")


@pytest.mark.parametrize("magic", ["", "%%parallel -n 2\n", "%%parallel --io 2\n"])
@pytest.mark.parametrize(
    ("assigned", "read"),
    [
        ("name = letter", "name"),
        ("name = [letter]", "name[0]"),
        ("name = letter", "inner()"),
        ("config.name = letter", "config.name"),
        ("table['name'] = letter", "table['name']"),
    ],
)
def test_an_object_follows_what_the_loop_assigns(notebook, magic, assigned, read):
    notebook.run(f"""
        config, table = __import__("types").SimpleNamespace(name=""), {{"name": ""}}
        inner, model = pm.per_worker(lambda: name), pm.per_worker(lambda: {read}.upper())
        def use(): return time.sleep(0.02) or model()
    """)
    for _ in range(3):
        notebook.run(f"{magic}out = []\nfor letter in 'abcdef':\n    {assigned}\n    out.append(use())")
        notebook.run("assert out == list('ABCDEF'), out")


@pytest.mark.parametrize("magic", ["", "%%parallel -n 1\n"])
def test_an_object_stays_while_the_loop_assigns_equal_values(notebook, magic):
    notebook.run("model = pm.per_worker(lambda: (sizes[0], os.urandom(8)))")
    notebook.run(f"{magic}out = []\nfor n in range(6):\n    sizes = [n // 3]\n    out.append(model())")
    notebook.run("assert [size for size, _ in out] == [0, 0, 0, 1, 1, 1] and len(set(out)) == 2, out")


def test_an_object_is_made_again_when_a_cached_loader_has_another_answer(notebook):
    notebook.run("""
        import functools
        @functools.cache
        def load(): return open("text").read()
        model = pm.per_worker(lambda: load() + "!")
        for text in "a", "bb":
            with open("text", "w") as file: file.write(text)
            load.cache_clear(), load()
            assert pm.map(lambda _: model(), range(2)) == [text + "!"] * 2
    """)
