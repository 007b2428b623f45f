"""A run's log, as a CSV file and as TensorBoard events. The CSV file is the one that counts."""

import csv
import io
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.storage import files

Row = Mapping[str, Any]  # numbers, or their text as read back
UPDATE, STEPS, ELAPSED = "misc/nupdates", "misc/global_timesteps", "misc/time_elapsed"
_MEGABYTES = 2000
OWN_EVENTS = re.compile(r"events\.out\.tfevents\.(\d+)")  # other programs add their host's name


def read_rows(path: Path, last_update: float = float("inf")) -> list[Row]:
    """Read the rows up to `last_update`, in order of update, however the file is sorted.

    A line that cannot be read, as a crash may leave, is an error only if a row is missing.
    """
    if not path.exists() or last_update < 1:
        return []
    try:
        text = files.read_at_most(path, _MEGABYTES).decode("utf-8-sig", errors="replace")
    except (OSError, UsageError) as error:
        raise UsageError(f"cannot continue {path}: {error}") from None
    rows: dict[float, Row] = {}
    problems, reader = [], csv.DictReader(io.StringIO(text, newline=""))
    while True:
        try:
            row = next(reader)
            if None in row.values() or not any(row.values()):  # cut off, or empty
                continue
            numbers = {column: float(cell) for column, cell in row.items() if cell}
            if missing := {UPDATE, STEPS, ELAPSED} - numbers.keys():
                raise ValueError(f"no value for {min(missing)}")
        except StopIteration:
            break
        except (csv.Error, ValueError, TypeError) as error:
            problems.append((reader.line_num, str(error)[:120]))
            continue
        row, update = {column: row[column] for column in numbers}, numbers[UPDATE]
        if update <= last_update and rows.setdefault(update, row) != row:
            raise _unreadable(path, reader.line_num, f"update {update:.0f} is there twice")
    if problems and len(rows) < last_update:
        raise _unreadable(path, *problems[0])
    return [rows[update] for update in sorted(rows)]


def last_row(path: Path) -> dict[str, float]:
    """The numbers of the last whole line, without reading the rest. There may be none."""
    with suppress(OSError, ValueError, IndexError), path.open("rb") as file:
        header = file.readline()
        file.seek(max(len(header), path.stat().st_size - 2**16))
        lines = [
            line.decode().strip().split(",") for line in (header, file.read().split(b"\n")[-2])
        ]
        return {name: float(cell) for name, cell in zip(*lines, strict=True) if cell}
    return {}


def _unreadable(path: Path, line: int, cause: str) -> UsageError:
    return UsageError(
        f"cannot continue {path}: line {line} is not as the run wrote it, numbers between commas "
        f"({cause}). Restore the file or move it away"
    )


def is_as_written(path: Path, last_update: float) -> bool:
    """Whether the file holds nothing but a run's own rows up to `last_update`, byte for byte."""
    try:
        rows = read_rows(path, last_update)
    except UsageError:
        return False
    return path.read_bytes() == _as_table(rows)


def _columns_of(rows: list[Row]) -> list[str]:
    return sorted({column for row in rows for column in row})


def _as_table(rows: list[Row]) -> bytes:
    columns = _columns_of(rows)
    return _as_csv(columns, [{column: column for column in columns}, *rows])


def _as_csv(columns: list[str], rows: list[Row]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class Log:
    """Starts over with `rows`, so that a resumed run has no duplicate and no missing row.

    If `is_resumed`, it replaces the event files that this program wrote before.
    """

    def __init__(
        self, table: Path, events_folder: Path, rows: list[Row], *, is_resumed: bool = False
    ) -> None:
        self._table = table
        self._columns: list[str] = []
        with files.naming(table):
            names = (OWN_EVENTS.fullmatch(path.name) for path in events_folder.glob("events.*"))
            older = {int(name[1]): events_folder / name[0] for name in names if name}
            for old in older.values() if is_resumed else ():
                old.unlink()
            if not rows:
                table.unlink(missing_ok=True)
        # An open TensorBoard moves on only to a file whose name sorts after the last one's.
        stamp = max(int(time.time()), max(older, default=0) + 1)
        self._events = events_folder / f"events.out.tfevents.{stamp}"
        if rows:
            self._rewrite_table(rows)
            start = time.time() - float(rows[-1][ELAPSED])
            self._append_events([(start + float(row[ELAPSED]), row) for row in rows])

    def write(self, row: Row) -> None:
        if row.keys() <= set(self._columns):
            files.append(self._table, _as_csv(self._columns, [row]))
        else:
            self._rewrite_table([*read_rows(self._table), row])
        self._append_events([(time.time(), row)])

    def sync(self) -> None:
        """Flush the log before a checkpoint, so that a power cut cannot leave it behind that."""
        if self._columns:
            with files.naming(self._table):
                files.sync(self._table)

    def _rewrite_table(self, rows: list[Row]) -> None:
        self._columns = _columns_of(rows)
        files.write_whole(self._table, _as_table(rows))

    def _append_events(self, timed_rows: list[tuple[float, Row]]) -> None:
        # TensorBoard is slow to import, and its threaded writer would hide a full disk.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        buffer = io.BytesIO()
        records = RecordWriter(buffer)
        if not self._events.exists():
            files.make_folder(self._events.parent)
            first = Event(wall_time=timed_rows[0][0], file_version="brain.Event:2")
            records.write(first.SerializeToString())
            # This makes an open TensorBoard forget the curves that it has read so far.
            restart = Event(wall_time=first.wall_time, session_log={"status": SessionLog.START})
            records.write(restart.SerializeToString())
        for moment, row in timed_rows:
            event = Event(wall_time=moment, step=int(float(row[STEPS])))
            for column, value in row.items():
                event.summary.value.add(tag=column, simple_value=float(value))
            records.write(event.SerializeToString())
        files.append(self._events, buffer.getvalue())
