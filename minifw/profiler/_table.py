"""Events summed by name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from minifw.profiler._events import Event

TIMES = {
    "self_cpu_time_total": "Self CPU",
    "cpu_time_total": "CPU total",
    "self_device_time_total": "Self GPU",
    "device_time_total": "GPU total",
}


@dataclass
class Average:
    """All the events of one name. Times are in microseconds, and "self" leaves out inner events."""

    kind: str
    key: str
    input_shapes: str
    count: int = 0
    self_cpu_time_total: float = 0
    cpu_time_total: float = 0
    self_device_time_total: float = 0
    device_time_total: float = 0


def _duration(microseconds: float) -> str:
    return f"{microseconds / 1e3:.2f} ms" if microseconds >= 1e3 else f"{microseconds:.1f} us"


class Averages(list[Average]):
    """What `key_averages` returns."""

    def table(
        self, sort_by: str | None = None, row_limit: int = 100, max_name_column_width: int = 55
    ) -> str:
        """Text with a row per range, op and kernel, by default with the slowest first."""
        has_device = any(row.device_time_total for row in self)
        order = sort_by or ("device_time_total" if has_device else "cpu_time_total")
        order = order.replace("cuda", "device")
        if order not in (*TIMES, "count"):
            raise ValueError(f"table: sort_by must be one of {[*TIMES, 'count']}, not {sort_by!r}.")
        rows = sorted(self, key=lambda row: getattr(row, order), reverse=True)
        shown = [name for name in TIMES if has_device or "cpu" in name]
        has_shapes = any(row.input_shapes for row in self)
        header = [
            "Name",
            "Kind",
            "Calls",
            *map(TIMES.__getitem__, shown),
            "Input shapes" * has_shapes,
        ]
        cells = [header]
        for row in rows[:row_limit] if row_limit > 0 else rows:
            times = (_duration(getattr(row, name)) for name in shown)
            name = row.key[:max_name_column_width]
            cells.append([name, row.kind, str(row.count), *times, row.input_shapes])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        aligns = ["<", "<", *">" * (1 + len(shown)), "<"]
        formats = [f"{align}{width}" for align, width in zip(aligns, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in cells]
        lines += (
            f"{TIMES[name]} time total: {_duration(sum(getattr(row, name) for row in self))}"
            for name in shown
            if name.startswith("self")
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()


def averages(events: Iterable[Event], by_shape: bool) -> Averages:
    rows: dict[tuple[str, str, str], Average] = {}
    for event in events:
        key = event.kind, event.name, str(event.input_shapes or "") * by_shape
        row = rows.setdefault(key, Average(*key))
        row.count += 1
        for name in TIMES:
            setattr(row, name, getattr(row, name) + getattr(event, name))
    return Averages(rows.values())
