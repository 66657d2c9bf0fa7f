"""Runs a cell or a call in each rank of a `torch.distributed` group, as one job whose items are the ranks."""

import pickle
import shutil
import sys
import tempfile
import time
from typing import Any, NamedTuple

import psutil

from parallel_magics import system
from parallel_magics.dedicated import arrival, collectives, group, randomness, sending
from parallel_magics.dedicated.messages import FAILURE, CodeEnded, NotebookState, Outcome, Printed, Results, Started
from parallel_magics.dedicated.processes import DedicatedProcess, processes
from parallel_magics.dedicated.rank import VALUE, RunRank
from parallel_magics.errors import CannotSend, ItemTimeout, ParallelError, WorkerDied, add_note
from parallel_magics.jobs import debugging, failures
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.run import Delivery, Kind, Run, RunSpec
from parallel_magics.pool import pages
from parallel_magics.pool.launcher import OUT_OF_MEMORY
from parallel_magics.telemetry.lanes import UNCLAIMED
from parallel_magics.transfer.names import Names
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import Gpu, OutputEvent

_LOOK = 0.25  # seconds between checks of the ranks' stacks
_FOR_A_DEATH = 0.3  # seconds to wait for news of a death, which another rank may notice before we do
_FOR_RANK_0 = 1.5  # seconds for rank 0 to leave the user's code after the other ranks are ended


class RankLayout(NamedTuple):
    """How many ranks there are, and the GPU and number of threads that each gets."""

    size: int
    gpus: tuple[Gpu, ...]  # one for each rank, or none
    threads: int


def _environment(rank: int, layout: RankLayout) -> dict[str, str]:
    """Return the variables that torchrun sets, and those that keep the group local. Nothing listens on the port."""
    addresses = psutil.net_if_addrs().items()
    loopback = next((name for name, own in addresses if any(each.address == "127.0.0.1" for each in own)), "lo")
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(layout.size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        **({} if layout.gpus else {"ACCELERATE_USE_CPU": "true"}),  # or accelerate would ignore the group
    }


def _for_rank(notebook: NotebookState, rank: int, layout: RankLayout) -> NotebookState:
    """Return the notebook's state with this rank's environment variables added."""
    context = pickle.loads(notebook.spec.context)
    context = context._replace(environment=context.environment | _environment(rank, layout))
    return notebook._replace(spec=notebook.spec._replace(context=pickle.dumps(context, 5)))


class RanksRun(Run):
    """Runs the code in one dedicated process for each rank. All start together, and the first failure ends them all."""

    def __init__(self, spec: RunSpec, shared: SharedData, layout: RankLayout, names: Names | None) -> None:
        super().__init__(spec, Delivery(kind=Kind.MAP, ordered=False, shows_output=True))
        self._shared, self._layout, self._names = shared, layout, names
        self._ranks: dict[int, DedicatedProcess] = {}
        self._watches: dict[int, collectives.RankWatch] = {}  # for the ranks that are running the user's code
        self._finished: list[int] = []
        self._warned: set[object] = set()
        self._stderr: dict[int, str] = {}  # the last stderr output of each rank other than 0
        self._started: float | None = None
        self._next_look, self._has_told, self._is_sending_back, self._is_halted = 0.0, False, False, False
        self._packet = Packet(start=0, block=1, shared=shared)
        self._folder: str | None = None
        self.results: Results | None = None  # of rank 0

    @property
    def where(self) -> str:
        """A phrase for messages that says where the job runs."""
        return f"on {self._layout.size} ranks"

    def start(self) -> None:
        """Start a process for each rank, and send it the notebook's state and the code to run."""
        layout, shared = self._layout, self._shared
        self.ledger.take(self._packet, lambda: self.feed.fill_unpacked(self._packet, layout.size + 1))
        self._folder = tempfile.mkdtemp(
            prefix="parallel-magics-ranks-", dir=pages.board.folder if pages.board else None
        )
        notebook = sending.notebook_state_for(shared, layout.size, layout.threads, self._names)
        preload = ["torch", *sending.preloads(shared, "torch"), RunRank.__module__]
        visible = ",".join(each.name for each in layout.gpus)  # as under torchrun, each rank sees them all
        for rank in range(layout.size):
            gpu = Gpu(layout.gpus[rank].number, visible) if layout.gpus else None
            self._ranks[rank] = process = processes.start("rank", rank, preload, gpu)
            command = RunRank(_for_rank(notebook, rank, layout), rank, self._folder, gpu and gpu.number)
            processes.send(process, command, [shared.segment])

    def _has_news(self) -> bool:
        """Return whether `_wait` can stop waiting: a rank has something to handle, or the run was aborted."""
        return any(process.has_news() for process in self._ranks.values()) or self._aborted is not None

    def _wait(self) -> None:
        processes.wait(self.nap, self._has_news)

    def _retry(self, items: range, attempt: int) -> None:
        raise ParallelError("A rank cannot run again by itself.")

    def _advance(self) -> None:
        """Handle what the ranks have sent, and check for waits and timeouts if that is due."""
        self.catch_up()
        if not self.error and time.perf_counter() >= self._next_look:
            self._next_look = time.perf_counter() + _LOOK
            self._look()

    def catch_up(self) -> None:
        """Handle the messages and deaths that have arrived, without waiting for more."""
        for rank, process in list(self._ranks.items()):
            while process.inbox:
                self._on_message(rank, *process.inbox.popleft())
            if process.death and self._ranks.pop(rank, None):
                self._watches.pop(rank, None)
                self._fail(rank, _died(rank, process))

    def _on_message(self, rank: int, message: object, segment: Segment) -> None:
        if isinstance(message, Printed):
            self._show(rank, message.events)
        elif isinstance(message, Started):
            self._watches[rank] = collectives.RankWatch(self._ranks[rank])
            self._started = self._started or time.perf_counter()
        elif isinstance(message, CodeEnded):
            self._watches.pop(rank, None)
            self._ranks[rank].waits = False
            self._is_sending_back |= rank == 0
        elif isinstance(message, Outcome):
            self._on_outcome(rank, message, segment)

    def _show(self, rank: int, events: list[OutputEvent]) -> None:
        """Show rank 0's output, and each distinct warning once, whichever rank gives it."""
        for event in events:
            is_warning = event.kind == "warning" or (event.kind == "log" and event.content[1]["levelno"] >= 30)
            text = (event.content[0] if event.kind == "warning" else event.content[1]["msg"]) if is_warning else None
            if text not in self._warned if is_warning else rank == 0:
                self.output.add([event])
            elif event.kind == "stderr":
                self._stderr[rank] = (self._stderr.get(rank, "") + event.content)[-1000:]
            self._warned.add(text)
        self.output.show_item(0)

    def _on_outcome(self, rank: int, outcome: Outcome, segment: Segment) -> None:
        """Record a rank's value or fail the run with its error. Rank 0's changes are kept for the notebook."""
        process, namespace, objects = self._ranks[rank], self._shared.namespace, self._shared.objects
        results = arrival.open_results(outcome.results, segment, namespace, objects)[0] if outcome.results else None
        if rank == 0:
            self.results, self._is_sending_back = results, False
        self._finished.append(rank)
        if self.error or self._is_halted:
            return
        if outcome.error:
            error = arrival.open_parcel(outcome.error, segment, namespace, objects)[0]
            if not (isinstance(error, RuntimeError) and self._finds_death()):
                self._fail(rank, _raised(rank, error))
                debugging.note_origin(error, processes.hold_for_debugger(process), FAILURE, "the code", f"rank {rank}")
        elif results:
            if (why := results.left_out.pop(VALUE, None)) and not self._names:
                self._fail(rank, CannotSend(f"The value of rank {rank} cannot come back: {why}"))
            else:
                self.ledger.add_values(self._packet, rank, [results.extras.get(VALUE)])

    def _finds_death(self) -> bool:
        """Wait briefly for a rank's death, fail the run if there is one, and return whether the run has failed.

        One rank's broken connection may be the first sign of another's death, which is then the error to raise.
        """
        deadline = time.perf_counter() + _FOR_A_DEATH
        while time.perf_counter() < deadline and not any(each.death for each in self._ranks.values()):
            processes.wait(0.02, lambda: False)
        for rank, process in self._ranks.items():
            if process.death:
                self._fail(rank, _died(rank, process))
        return self.error is not None

    def _fail(self, rank: int, error: BaseException) -> None:
        """Fail the run with this rank's error, unless it has already failed or been halted."""
        if not (self.error or self._is_halted):
            if (words := self._stderr.get(rank, "").strip()) and isinstance(error, WorkerDied):
                add_note(error, f"Its last output was:\n{words}")
            self.fail(rank, error, 0)

    def _look(self) -> None:
        """Report ranks that are waiting for another, and fail a run that has timed out or cannot continue."""
        for watch in self._watches.values():
            watch.look()
        timeout, watches = self.options.timeout, self._watches
        if timeout and watches and time.perf_counter() > (self._started or 0) + timeout:
            rank = min(watches, key=lambda rank: watches[rank].waited)
            frames = watches[rank].process.worker.stack(UNCLAIMED)
            self._fail(
                rank, ItemTimeout(failures.located(f"rank {rank} ran past the timeout of {timeout:g} s", frames))
            )
        text = collectives.describe_wait(watches, self._finished)
        for process in self._ranks.values():
            process.findings = []
        if text and self._finished and all(watch.waited >= collectives.STUCK_SECONDS for watch in watches.values()):
            self._fail(min(watches), ParallelError(text))
        elif text:
            first = watches[min(watches)].process
            first.findings = [{"kind": "ranks", "text": text, "worker": str(first.worker.serial), "key": "ranks"}]
            if not self._has_told:
                self._has_told = True
                self.tell(text)

    def halt(self, hurried: bool) -> None:
        """End the other ranks, and let rank 0 send back what it had done by then, as after an error in the kernel."""
        self._is_halted = True
        for rank, process in list(self._ranks.items()):
            if rank and not process.held_until:
                processes.end(self._ranks.pop(rank))
        if 0 in self._watches and (pid := self._ranks[0].worker.pid):
            system.processes.interrupt(pid)
        deadline = time.perf_counter() + _FOR_RANK_0
        while 0 in self._ranks and (self._is_sending_back or (0 in self._watches and time.perf_counter() < deadline)):
            processes.wait(0.05, self._ranks[0].has_news)
            self.catch_up()

    def close(self) -> None:
        for process in self._ranks.values():
            if not process.held_until:
                processes.end(process)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._shared.forget_parcels()


def _died(rank: int, process: DedicatedProcess) -> WorkerDied:
    """Return the error to raise for a rank whose process has died, with the cause and the line where it was."""
    advice = ["Use fewer ranks, or smaller batches."] * (process.death == OUT_OF_MEMORY)
    return WorkerDied(failures.located(f"rank {rank} was ended by {process.death}", process.last_frames, *advice))


def _raised(rank: int, error: BaseException) -> BaseException:
    """Return the error to raise for a rank's exception. A `SystemExit` is replaced, since it would end the kernel."""
    if isinstance(error, SystemExit):
        return WorkerDied(failures.located(f"rank {rank} called sys.exit({error.code!r})", failures.frames_of(error)))
    add_note(error, f"Raised by rank {rank}.")
    return error


class RanksConsumer(Consumer):
    """Takes each rank's value, and makes rank 0's changes to the notebook."""

    kind, can_resume = Kind.MAP, False

    def __init__(self, label: str, shared: SharedData, layout: RankLayout, names: Names | None) -> None:
        """Set up the consumer. `names` describes a cell's code, and is None for a function call."""
        self.label, self._shared, self._layout, self._names = label, shared, layout, names
        self._values: dict[int, Any] = {}

    def open_input(self) -> Feed:
        return Feed(range(self._layout.size))

    def prepare(self, spec: RunSpec) -> Run:
        return RanksRun(spec, self._shared, self._layout, self._names)

    def deliver(self, job: Job) -> list[Any]:
        """Run the job to its end, and return each rank's value in order."""
        job.refusal = "Ranks cannot be resumed. Run the cell again: it goes on from what rank 0 had sent back."
        job.complete()
        return [self._values[rank] for rank in sorted(self._values)]

    def begin(self, run: Run) -> None:
        assert isinstance(run, RanksRun)
        run.start()

    def take(self, run: Run, result_range: ResultRange) -> None:
        """Record the value of a rank that has finished."""
        self._values[result_range.start] = result_range.values[0]
        run.consume(result_range)

    def wind_up(self, run: Run, error: BaseException | None) -> None:
        """Apply rank 0's changes to the notebook, even after an error, and print what was left out."""
        assert isinstance(run, RanksRun)
        if not (results := run.results):
            return
        lines = arrival.apply(results._replace(environment={}), self._shared.namespace)
        randomness.restore(results.generators)
        if of_group := [name for name, why in results.left_out.items() if group.OF_GROUP in why]:
            lines.append(f"Left out, as parts of the ranks' group: {arrival.listed(of_group)}.")
        lines += [f"Left out: {why}" for name, why in results.left_out.items() if name not in of_group]
        if lines:
            print("\n".join(lines), file=sys.stderr)

    def on_end(self, job: Job) -> None:
        self._shared = SharedData({})  # the last job need not keep the model alive

    def results(self, job: Job) -> dict[int, Any]:
        return dict(sorted(self._values.items()))
