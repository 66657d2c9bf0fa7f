"""The HTTP routes that the sidebar calls. Only the snapshot route is public API."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from parallel_magics.server.view import Gone, KernelView, name_notebooks
from parallel_magics.telemetry.observer import empty_snapshot

T = TypeVar("T")
_ACTIONS = {
    each.__name__: each for each in (KernelView.cancel, KernelView.stack, KernelView.restart, KernelView.switch)
}


def _pid_of(kernel: object) -> int | None:
    """Return the process id of a kernel that Jupyter manages, or None if it has no local process."""
    return getattr(getattr(kernel, "provisioner", None), "pid", None)


class _KernelHandler(APIHandler):
    """The base of our routes: it finds the view of the kernel that a request names."""

    auth_resource = "kernels"

    def initialize(self, views: dict[str, KernelView]) -> None:
        self._views = views

    async def _answer(self, kernel_id: str, work: Callable[[KernelView], T]) -> T:
        """Run `work` on the kernel's refreshed view, in a thread. Raise `Gone` if the kernel has no board."""
        for key in [key for key in self._views if key not in self.kernel_manager]:
            self._views.pop(key).close()
        if kernel_id not in self.kernel_manager:
            raise web.HTTPError(404, "There is no such kernel.")
        kernel = self.kernel_manager.get_kernel(kernel_id)
        pid, file = _pid_of(kernel), getattr(kernel, "connection_file", "")
        view = self._views.setdefault(kernel_id, KernelView())

        def locked() -> T:
            with view.lock:
                view.follow(file, pid)
                return work(view)

        return await asyncio.to_thread(locked)


class _Snapshot(_KernelHandler):
    """Answers with a kernel's snapshot."""

    @web.authenticated
    @authorized
    async def get(self, kernel_id: str) -> None:
        try:
            snapshot = await self._answer(kernel_id, KernelView.snapshot)
        except Gone:
            snapshot = empty_snapshot()
        if any(gpu["others"] for gpu in snapshot["gpus"]):
            await asyncio.to_thread(name_notebooks, snapshot, await self._notebooks())
        self.set_header("Cache-Control", "no-store")
        self.finish(json.dumps(snapshot))

    async def _notebooks(self) -> dict[int, str]:
        """Return the path of each open notebook, by its kernel's pid, to name the other users of a GPU."""
        found = {}
        for session in await self.session_manager.list_sessions():  # type: ignore[no-untyped-call]
            if (key := session["kernel"]["id"]) in self.kernel_manager and (
                pid := _pid_of(self.kernel_manager.get_kernel(key))
            ):
                found[pid] = session["path"]
        return found


class _Displays(_KernelHandler):
    """Answers with the latest version of the live outputs, whose updates a browser tab may have missed."""

    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def get(self, kernel_id: str) -> None:
        try:
            displays = await self._answer(kernel_id, KernelView.displays)
        except Gone:
            displays = []
        self.set_header("Cache-Control", "no-store")
        self.finish(json.dumps(displays))


class _Action(_KernelHandler):
    """Carries out one of the sidebar's buttons."""

    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self, kernel_id: str, action: str, target: str) -> None:
        act = _ACTIONS[action]
        try:
            self.finish(json.dumps({"lines": await self._answer(kernel_id, lambda view: act(view, target))}))
        except Gone:
            raise web.HTTPError(404, "It is no longer running.") from None


def routes(base_url: str) -> list[tuple[str, type, dict[str, Any]]]:
    kernel, shared = url_path_join(base_url, r"parallel-magics/kernels/([\w-]+)"), {"views": dict[str, KernelView]()}
    actions = rf"{kernel}/({'|'.join(_ACTIONS)})/(\w+)"
    return [(kernel, _Snapshot, shared), (f"{kernel}/displays", _Displays, shared), (actions, _Action, shared)]
