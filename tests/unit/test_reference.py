"""The names in the reference are the public ones, and stay as they were released."""

import dataclasses
import re
import runpy

import parallel_magics as pm
from parallel_magics.notebook.magics import ParallelMagics
from parallel_magics.options import FLAGS, LOOP_FLAGS, Options
from parallel_magics.worker.resident import Worker
from tests.docs.test_docs import ROOT

REFERENCE = runpy.run_path(ROOT / "scripts" / "reference.py")
bare_signature = REFERENCE["bare_signature"]


def test_the_reference_is_that_of_todays_docstrings_and_has_every_public_name():
    page = REFERENCE["PAGE"].read_text()
    assert page == REFERENCE["page"](), "run scripts/reference.py"
    assert set(re.findall(r"^### `pm\.(\w+)", page, re.M)) == set(pm.__all__)


# Programs rely on these. A name or a parameter may be added, and none may go or move.
SIGNATURES = {
    "map": "(fn, *iterables, **options)",
    "starmap": "(fn, iterable, **options)",
    "imap": "(fn, *iterables, ordered=True, window=None, **options)",
    "parallel": "(fn=None, /, **options)",
    "per_worker": "(factory)",
    "current_worker": "()",
    "last_job": "()",
    "snapshot": "()",
    "launch": "(fn, *args, ranks, gpus=None, threads=None, timeout=None)",
    "loader": "(dl)",
    "diagnose": "(dl, *, seconds=20)",
    "Failure": "(index, item, error)",
    "Pool": "(processes=None, initializer=None, initargs=(), maxtasksperchild=None, context=None, *, gpus=None, "
    "threads=None)",
    "Executor": "(max_workers=None, mp_context=None, initializer=None, initargs=(), *, max_tasks_per_child=None, "
    "gpus=None, threads=None)",
}
BASES = {
    "ParallelError": Exception,
    **dict.fromkeys(["CannotSend", "UnsafeLoop", "WorkerDied", "ItemTimeout"], pm.ParallelError),
    "ParallelWarning": UserWarning,
    **dict.fromkeys(["LostChangeWarning", "SerialLoopWarning"], pm.ParallelWarning),
}
KEYWORDS = "workers threads gpus chunk timeout retries errors seed private pool progress serial io rate keep reuse"
SPELLINGS = """-n --threads --gpus --chunk --timeout --retries --errors --seed --private --pool --quiet --serial
    --io --rate --keep --reuse --ordered --allow-break --explain --background --ranks --resume"""


def test_the_public_names_keep_their_signatures_and_bases():
    assert set(pm.__all__) == {*SIGNATURES, *BASES}
    assert {name: bare_signature(getattr(pm, name)) for name in SIGNATURES} == SIGNATURES
    assert {name: getattr(pm, name).__base__ for name in BASES} == BASES


def test_the_options_and_the_magics_keep_their_names():
    assert list(FLAGS) == KEYWORDS.split() == [field.name for field in dataclasses.fields(Options)]
    assert [flag.name for flag in (FLAGS | LOOP_FLAGS).values()] == SPELLINGS.split()
    assert {kind: set(names) for kind, names in ParallelMagics.magics.items()} == {
        "line": {"parallel", "workers", "loaders", "memory", "monitor"},
        "cell": {"parallel"},
    }


def test_a_job_and_a_worker_keep_their_members():
    assert pm.map(abs, [-1], serial=True) == [1]
    job = pm.last_job()
    assert dir(job) == ["cancel", "failures", "plot", "results", "resume", "wait"]
    assert (job.results, job.failures) == ({0: 1}, [])
    assert (bare_signature(job.resume), bare_signature(job.plot)) == ("(**options)", "()")
    assert bare_signature(Worker) == "(index, count, gpu)"
