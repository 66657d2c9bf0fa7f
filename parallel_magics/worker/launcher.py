"""The clean process that starts workers and reports their exits.

It has run none of the user's code and has no threads, so it is safe to fork, as the kernel is not. Unlike
multiprocess's own fork server it is ours alone, leaves no socket file, and can preload libraries later on.
"""

import gc
import importlib
import os
import select
import signal
import socket
from contextlib import suppress
from typing import Any

import multiprocess
from multiprocess.connection import Connection

from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import main
from parallel_magics.worker.messages import Exited, Launch


def serve(fd: int) -> None:
    channel = Channel(socket.socket(fileno=fd))
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)  # a worker's own children may hold its pipes open
    children: dict[int, Any] = {}
    with suppress(EOFError):
        while True:
            ready = select.select([wake, channel.link], [], [])[0]
            if wake in ready:
                wake.recv(4096)
            deliveries = channel.receive() if channel.link in ready else []
            while deliveries:
                request, descriptors = deliveries.pop(0)
                others = [
                    fd,
                    wake.fileno(),
                    waker.fileno(),
                    *(each.fd for _, held in deliveries for each in held),
                ]
                children[request.serial] = _start(request, descriptors, others)
                descriptors.clear()
            for serial, child in list(children.items()):
                if child.exitcode is not None:
                    channel.send(Exited(serial, child.exitcode))
                    children.pop(serial).close()
    os._exit(0)  # the kernel has gone, and its lifelines end the workers


def _start(request: Launch, descriptors: list[Segment], others: list[Any]) -> Any:
    forks = request.start_method == "forkserver"
    if forks:
        for name in request.preload:
            with suppress(Exception):  # the worker meets the same error, and reports it
                importlib.import_module(name)
        gc.freeze()  # the collector would write to every page, and so copy it
    ends = [Connection(each.detach()) for each in descriptors]  # these can cross to a spawned process too
    context = multiprocess.get_context("fork" if forks else "spawn")
    child = context.Process(target=_become_worker, args=(request, ends, others if forks else []))
    child.start()
    for end in ends:
        end.close()
    return child


def _become_worker(request: Launch, ends: list[Any], inherited: list[int]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    gc.enable()
    if request.gpu:  # before any of the user's code can start CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = request.gpu.name
    descriptors = [os.dup(end.fileno()) for end in ends]
    for end in ends:
        end.close()
    for fd in inherited:
        os.close(fd)
    main.serve(request, *descriptors)
