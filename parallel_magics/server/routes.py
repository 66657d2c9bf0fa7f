"""The routes. Only the snapshot's is public."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from parallel_magics.server.view import Gone, KernelView
from parallel_magics.telemetry.observer import empty_snapshot


class _Handler(APIHandler):
    """The base of our routes: it finds the view of the kernel that a request names."""

    auth_resource = "kernels"

    def initialize(self, views: dict[str, KernelView]) -> None:
        self._views = views

    async def _answer(self, kernel_id: str, work: Callable[[KernelView], object]) -> object:
        """Raises `Gone` if the kernel has no board."""
        for key in [key for key in self._views if key not in self.kernel_manager]:
            self._views.pop(key).close()
        if kernel_id not in self.kernel_manager:
            raise web.HTTPError(404, "There is no such kernel.")
        kernel = self.kernel_manager.get_kernel(kernel_id)
        pid, file = getattr(getattr(kernel, "provisioner", None), "pid", None), getattr(kernel, "connection_file", "")
        view = self._views.setdefault(kernel_id, KernelView())

        def locked() -> object:
            with view.lock:
                view.follow(file, pid)
                return work(view)

        return await asyncio.to_thread(locked)


class _Snapshot(_Handler):
    """Answers with a kernel's snapshot."""

    @web.authenticated
    @authorized
    async def get(self, kernel_id: str) -> None:
        try:
            snapshot = await self._answer(kernel_id, KernelView.snapshot)
        except Gone:
            snapshot = empty_snapshot()
        self.set_header("Cache-Control", "no-store")
        self.finish(json.dumps(snapshot))


class _Action(_Handler):
    """Carries out one of the sidebar's buttons."""

    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self, kernel_id: str, action: str, target: str) -> None:
        act = {"cancel": KernelView.cancel, "stack": KernelView.stack, "restart": KernelView.restart}[action]
        try:
            self.finish(json.dumps({"lines": await self._answer(kernel_id, lambda view: act(view, target))}))
        except Gone:
            raise web.HTTPError(404, "It is no longer running.") from None


def routes(base_url: str) -> list[tuple[str, type, dict[str, Any]]]:
    kernel, shared = url_path_join(base_url, r"parallel-magics/kernels/([\w-]+)"), {"views": dict[str, KernelView]()}
    return [(kernel, _Snapshot, shared), (rf"{kernel}/(cancel|stack|restart)/(\w+)", _Action, shared)]
