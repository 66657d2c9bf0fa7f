"""A real Jupyter kernel, whose jobs run under either way of starting workers, or on a Dask cluster."""

import os
import queue
import re
import sys
import tempfile
import textwrap
import time

import psutil
import pytest

from tests.support.cluster import START_METHOD, Cluster
from tests.support.notebook import PRELUDE, Notebook, Output

# Every job goes to the cluster, whatever number of workers it asks for.
ONTO_CLUSTER = """
    from parallel_magics.jobs import pools
    pools.pool.choose = lambda _, pools=pools, options=pools.Options(pool=client): pools.choose_pool(options)
"""


class Kernel(Notebook):
    def __init__(self, folder, start_method):
        from jupyter_client import KernelManager  # the tests marked `gpu` run where there is no Jupyter

        env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        self.cluster = Cluster(folder) if (on_cluster := start_method == "dask") else None
        env.update(
            PARALLEL_MAGICS_START_METHOD=START_METHOD if on_cluster else start_method,
            IPYTHONDIR=str(folder / ".ipython"),
        )
        env.pop("PYTEST_CURRENT_TEST", None)  # ipykernel behaves otherwise when it sees this
        self._sockets = tempfile.TemporaryDirectory()  # two kernels that start at once can pick the same TCP port
        place = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{self._sockets.name}/kernel"}
        self.manager = KernelManager(kernel_name="python3", **place)
        self.manager.start_kernel(cwd=str(folder), env=env, extra_arguments=["--HistoryManager.hist_file=:memory:"])
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.run(PRELUDE)
        if self.cluster:
            self.run(self.cluster.connect)
            self.run(ONTO_CLUSTER)

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def interrupt_at_print(self):
        """Arguments for `run` that interrupt a cell once, when its slow item has begun.

        That item's print waits if quick items of its block are still unchecked. Then the stall is the first sign.
        """
        interrupts = [self.manager.interrupt_kernel]

        def interrupt(_):
            if interrupts:
                interrupts.pop()()

        return {"on_stdout": interrupt, "on_stderr": lambda text: "stalled" in text and interrupt(text)}

    def run(self, code, raises=None, seconds=240, on_stdout=None, on_stderr=None, typed=()):
        """Run a cell. It must raise the exception named by `raises`, or none. Its prompts are answered from `typed`.

        `seconds` is there to end a hang. A slow, busy machine takes half a minute to import fastai.
        """
        request = self.client.execute(textwrap.dedent(code).strip("\n"), stop_on_error=False, allow_stdin=bool(typed))
        deadline, output, shown, typed = time.monotonic() + seconds, Output(), {}, list(typed)
        while True:
            if time.monotonic() > deadline:
                self.manager.interrupt_kernel()
                pytest.fail(f"no answer in {seconds} s: {output}")
            if typed and self.client.stdin_channel.msg_ready():
                self.client.get_stdin_msg()
                answer = typed.pop(0)
                answer() if callable(answer) else self.client.input(answer)
            try:
                message = self.client.get_iopub_msg(timeout=0.02 if typed else 1)
            except queue.Empty:
                assert self.manager.is_alive(), f"the kernel has died: {output}"
                continue
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "status" and content["execution_state"] == "idle":
                break
            if kind == "stream":
                setattr(output, content["name"], getattr(output, content["name"]) + content["text"])
                if content["name"] == "stdout":
                    output.order.append(content["text"])
                    if on_stdout:
                        on_stdout(output.stdout)
                elif on_stderr:
                    on_stderr, _ = None, on_stderr(output.stderr)
            elif kind == "error":
                output.traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
            elif kind == "execute_result":
                output.value = content["data"]["text/plain"]
            elif kind == "display_data":
                shown[content.get("transient", {}).get("display_id")] = len(output.displays)
                output.displays.append(content["data"])
                output.order.append(content["data"].get("text/plain", ""))
            elif kind == "update_display_data" and content["transient"]["display_id"] in shown:
                output.displays[shown[content["transient"]["display_id"]]] = content["data"]
                output.updates.append(content["data"])
        while (reply := self.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != request:
            pass
        output.error, output.message = reply["content"].get("ename"), reply["content"].get("evalue", "")
        assert output.error == raises, output.traceback or output.stderr or output
        return output

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()
        if self.cluster:
            self.cluster.stop()
