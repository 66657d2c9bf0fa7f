"""The table that `%memory` prints."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from parallel_magics.memory.census import NODE_BYTES, Holder
from parallel_magics.telemetry.text import cut, size

LEAST_BYTES = 1_000_000
_MOST_ROWS = 12
_IN_CYCLES = "  What you have let go may wait in a reference cycle, unlisted, until gc.collect()."
Sizes = dict[tuple[str, str], int]  # by device and path


class Row(NamedTuple):
    """What one holder has on one device."""

    device: str
    path: str
    bytes: int
    what: str
    cure: str


def _counted(count: int, noun: str) -> list[str]:
    return [f"{count:,} {noun}{'s' * (count != 1)}"] if count else []


def _what(holder: Holder) -> str:
    """Describe what the holder's memory consists of, such as "3 tensors, 40 MB of gradients"."""
    words = [*_counted(holder.tensors, "tensor"), *_counted(holder.arrays, "array")]
    words += [f"{holder.nodes:,} nodes of autograd's graphs"] * (holder.nodes * NODE_BYTES >= LEAST_BYTES / 2)
    words += [f"{size(holder.in_graphs)} saved by autograd"] * (holder.in_graphs >= LEAST_BYTES)
    return ", ".join(words + [f"{size(holder.in_gradients)} of gradients"] * (holder.in_gradients >= LEAST_BYTES))


def _cure(holder: Holder) -> str:
    """Return advice on how to free the holder's memory."""
    whole = holder.bytes.total()
    if holder.in_graphs + holder.nodes * NODE_BYTES > whole / 2:
        return "Keep .detach() or .item() of it, or compute it under torch.no_grad()."
    if holder.unseen > whole / 2:
        return f"It is a view that keeps a larger block alive: keep a .{'clone' if holder.tensors else 'copy'}() of it."
    chain = [holder]
    for each in chain:  # such as a model, its optimizer, and the optimizer's scheduler
        chain += [other for other, shared in each.others.items() if shared > whole / 2 and other not in chain][:3]
        if len(others := chain[1:]) >= 3:
            break
    words = "; ".join(dict.fromkeys(each.release for each in (holder, *others[:3]) if each.release))
    words += f" ({', '.join(each.path for each in others[:3])} too {'hold' if others[1:] else 'holds'} it)" * bool(
        others
    )
    return words + ", or zero_grad() for its gradients" * (holder.in_gradients > whole / 4)


def rows_of(holders: list[Holder]) -> list[Row]:
    """Turn the holders that were found into the table's rows, one for each device on which a holder has memory."""
    return [
        Row(device=device, path=holder.path, bytes=count, what=_what(holder), cure=_cure(holder))
        for holder in holders
        for device, count in holder.bytes.items()
        if count
    ]


def _growth(now: int, before: int) -> str:
    return "" if abs(now - before) < LEAST_BYTES / 2 else f"{'+' if now > before else '-'}{size(abs(now - before))}"


def _table(cells: list[list[str]]) -> Iterator[str]:
    """Yield an aligned line for each row, followed by a line with its advice, if it has any."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for path, amount, growth, what, cure in cells:
        yield f"  {path:<{widths[0]}}  {amount:>{widths[1]}}  {growth:>{widths[2]}}  {what}".rstrip()
        yield from [f"      {cure}"] if cure else ()


def _unexplained(device: str, explained: int) -> list[str]:
    """Return lines that compare torch's own count for a GPU with the memory that was found."""
    cuda = sys.modules.get("torch.cuda")
    if not (device.startswith("cuda") and cuda and cuda.is_initialized()):
        return []
    allocated, reserved = cuda.memory_allocated(device), cuda.memory_reserved(device)
    return [
        f"  torch counts {size(allocated)} in use, of which {size(max(0, allocated - explained))} is not explained.",
        f"  It keeps {size(reserved - allocated)} more for later, which torch.cuda.empty_cache() gives back.",
    ]


def _devices(rows: list[Row], is_kernel: bool) -> list[str]:
    """Return the devices that get a section, with the CPU last."""
    found, cuda = {row.device for row in rows}, sys.modules.get("torch.cuda")
    if is_kernel and cuda and cuda.is_initialized():
        found.update(f"cuda:{number}" for number in range(cuda.device_count()) if cuda.memory_reserved(number))
    return sorted(found, key=lambda device: (device == "cpu", device))


def sections(rows: list[Row], before: Sizes | None, whose: str = "") -> Iterator[str]:
    """Yield the report's section for each device.

    `before` holds the sizes from the previous report, if any. `whose` begins a worker's titles, and is empty for the
    kernel.
    """
    for device in _devices(rows, is_kernel=not whose):
        own = sorted((row for row in rows if row.device == device), key=lambda row: -row.bytes)
        shown, total = [row for row in own if row.bytes >= LEAST_BYTES][:_MOST_ROWS], sum(row.bytes for row in own)
        then = {path: count for (where, path), count in (before or {}).items() if where == device}
        change = "" if before is None else _growth(total, sum(then.values()))
        cells = [
            [
                cut(row.path, 60),
                size(row.bytes),
                "" if before is None else _growth(row.bytes, then.get(row.path, 0)),
                *row[3:],
            ]
            for row in shown
        ]
        if (rest := total - sum(row.bytes for row in shown)) >= LEAST_BYTES:
            cells.append([f"{len(own) - len(shown):,} smaller", size(rest), "", "", ""])
        if cells or change or device != "cpu":
            title = f"{whose}{device.upper() if device == 'cpu' else device}: {size(total)}"
            lines = [title + f", {change} since the last %memory" * bool(change), *_table(cells)]
            lines += [_IN_CYCLES] * (change.startswith("-") and not whose)
            yield "\n".join(lines + ([] if whose else _unexplained(device, total)))
