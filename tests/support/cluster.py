"""A real `dask scheduler` and `dask worker` processes on loopback, each in a folder of its own."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

START_METHOD = "spawn" if sys.platform == "win32" else "forkserver"


class Cluster:
    def __init__(self, folder, workers=2, start_method=START_METHOD):
        self.folder, self.file, self.workers = folder, folder / "scheduler.json", []
        self._env = os.environ | {"PARALLEL_MAGICS_START_METHOD": start_method}
        self.scheduler = self._start("scheduler", "scheduler", "--port=0", "--no-dashboard")
        deadline = time.monotonic() + 90
        while not (self.file.exists() and self.file.read_text().endswith("}")):
            assert self.scheduler.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        for _ in range(workers):
            self.add_worker()
        self.connect = f"""
            import distributed
            client = distributed.Client(scheduler_file={str(self.file)!r})
            client.wait_for_workers({workers or 1}, timeout=80) if {workers} else None
        """

    def _start(self, name, *arguments, **environment):
        (home := self.folder / name).mkdir()
        command = [sys.executable, "-m", "dask", *arguments, "--host=127.0.0.1", f"--scheduler-file={self.file}"]
        with open(home / "log", "w") as log:
            return subprocess.Popen(
                [*command, "--dashboard-address=127.0.0.1:0"],
                cwd=home,
                env=self._env | environment,
                stdout=log,
                stderr=log,
            )

    def add_worker(self, **environment):
        options = "--nthreads=1", "--no-nanny", "--no-dashboard", "--local-directory=."
        self.workers.append(self._start(f"worker{len(self.workers)}", "worker", *options, **environment))
        return self.workers[-1]

    def descendants(self):
        alive = [psutil.Process(each.pid) for each in self.workers if each.poll() is None]
        return [child for each in alive for child in each.children(recursive=True)]

    def stop(self):
        for process in [*self.workers, self.scheduler]:
            with suppress(ProcessLookupError):
                process.kill()
            process.wait()
