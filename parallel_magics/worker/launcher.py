"""The launcher: a clean process that starts workers and reports their exits.

The launcher has run none of the user's code and, on platforms where it forks, has no threads. So unlike the kernel it
is safe to fork. Unlike the fork server of multiprocess it is private to this package, leaves no socket file, and can
preload libraries after it has started.
"""

import gc
import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import multiprocess

from parallel_magics import system
from parallel_magics.callbacks import do_nothing
from parallel_magics.transfer.channel import Channel, Delivery
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import main
from parallel_magics.worker.environment import dormant
from parallel_magics.worker.environment.context import current_folder
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.messages import Exited, Launch
from parallel_magics.worker.preloading import Preload


def serve() -> None:
    """Run the launcher's main loop until the kernel disconnects. The connection to the kernel is passed as stdin."""
    channel = Channel.adopt(os.dup(0), blocking=False)
    system.machine.volunteer_for_oom_killer(450)  # Linux may kill a second process while the first is ending
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    children, running, requests = system.processes.Children(), dict[int, Any](), list[Delivery]()
    preloads: list[str] = []

    def leave() -> None:
        children.leave()
        channel.close()
        requests.clear()

    importer.install()
    with suppress(EOFError):
        while True:
            if children.wait(channel.link, writes=bool(channel.backlog), only_looks=bool(preloads)):
                requests += channel.receive()
            channel.flush()
            while requests:
                request, descriptors = requests.pop(0)
                if isinstance(request, Preload):
                    request.prepare()
                    preloads += request.modules
                    continue
                preloads.clear()  # preloading would take a core from the job, and delay reports of exits
                running[request.serial] = _start(request, descriptors, leave)
                children.add(running[request.serial])
            for serial, child in list(running.items()):
                if child.exitcode is not None:
                    channel.send(Exited(serial, child.exitcode))
                    running.pop(serial).close()
            if preloads:
                dormant.load(preloads.pop(0))
    os._exit(0)  # the kernel has gone, and the workers end with it


def _start(request: Launch, descriptors: list[Segment], leave: Callable[[], None]) -> Any:
    """Fork or spawn a worker. A forked child calls `leave` to release the launcher's own resources."""
    if current_folder() is None:  # spawning needs a working directory that exists
        os.chdir(os.sep)
    forks = request.start_method == "forkserver"
    if forks:
        for name in request.preload:
            with suppress(Exception):  # the worker meets the same error, and reports it
                importlib.import_module(name)
        gc.freeze()  # garbage collection would write to every memory page, forcing the child to copy it
    inherited = [system.processes.InheritedDescriptor(each.detach()) for each in descriptors]
    context = multiprocess.get_context("fork" if forks else "spawn")
    child = context.Process(target=_become_worker, args=(request, inherited, leave if forks else do_nothing))
    child.start()
    for each in inherited:
        each.close()
    return child


def _become_worker(
    request: Launch, inherited: list[system.processes.InheritedDescriptor], leave: Callable[[], object]
) -> None:
    """In a new child process, release the launcher's resources and run the worker's main loop."""
    leave()
    gc.enable()
    if request.gpu:  # before any of the user's code can start CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = request.gpu.name
    main.serve(request, *(each.take() for each in inherited))
