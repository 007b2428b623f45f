"""A run's log, as a CSV file and as TensorBoard events. The CSV file is the one that counts."""

import csv
import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.runs import files

Row = Mapping[str, Any]  # numbers, or their text as read back
UPDATE, STEPS, ELAPSED = "misc/nupdates", "misc/global_timesteps", "misc/time_elapsed"


def read_rows(path: Path, last_update: float = float("inf")) -> list[Row]:
    """The rows up to `last_update`. What a crash may have left after them is never parsed."""
    rows: list[Row] = []
    if not path.exists() or last_update < 1:
        return rows
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file)
        try:
            for row in reader:
                if None in row.values() or not any(row.values()):  # cut off, or empty
                    continue
                numbers = {column: float(cell) for column, cell in row.items() if cell}
                if missing := {UPDATE, STEPS, ELAPSED} - numbers.keys():
                    raise ValueError(f"no value for {min(missing)}")
                if numbers[UPDATE] <= last_update:
                    rows.append({column: row[column] for column in numbers})
                if numbers[UPDATE] >= last_update:
                    break
        except (csv.Error, ValueError, TypeError) as error:
            raise UsageError(
                f"cannot continue {path}: line {reader.line_num} is not as the run wrote it, "
                f"numbers between commas ({str(error)[:120]}). Restore the file or move it away"
            ) from None
    return rows


class Log:
    """Starts over with `rows`, so that a resumed run has no duplicate and no missing row."""

    def __init__(self, table: Path, events_folder: Path, rows: list[Row]) -> None:
        self._table = table
        self._columns: list[str] = []
        self._events = events_folder / f"events.out.tfevents.{time.time():.0f}"
        with files.naming(table):
            for old in events_folder.glob("events.out.tfevents.*"):
                old.unlink()
            if not rows:
                table.unlink(missing_ok=True)
        if rows:
            self._rewrite_table(rows)
            start = time.time() - float(rows[-1][ELAPSED])
            self._append_events([(start + float(row[ELAPSED]), row) for row in rows])

    def write(self, row: Row) -> None:
        if row.keys() <= set(self._columns):
            files.append(self._table, self._as_csv([row]))
        else:
            self._rewrite_table([*read_rows(self._table), row])
        self._append_events([(time.time(), row)])

    def sync(self) -> None:
        """Before a checkpoint: after a power cut, the log must not be behind it."""
        if self._columns:
            with files.naming(self._table):
                files.sync(self._table)

    def _rewrite_table(self, rows: list[Row]) -> None:
        self._columns = sorted({column for row in rows for column in row})
        header = {column: column for column in self._columns}
        files.write_whole(self._table, self._as_csv([header, *rows]))

    def _as_csv(self, rows: list[Row]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

    def _append_events(self, timed_rows: list[tuple[float, Row]]) -> None:
        # TensorBoard is slow to import, and its threaded writer would hide a full disk.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        buffer = io.BytesIO()
        records = RecordWriter(buffer)
        if not self._events.exists():
            with files.naming(self._events):
                self._events.parent.mkdir(parents=True, exist_ok=True)
            first = Event(wall_time=timed_rows[0][0], file_version="brain.Event:2")
            records.write(first.SerializeToString())
        for moment, row in timed_rows:
            event = Event(wall_time=moment, step=int(float(row[STEPS])))
            for column, value in row.items():
                event.summary.value.add(tag=column, simple_value=float(value))
            records.write(event.SerializeToString())
        files.append(self._events, buffer.getvalue())
