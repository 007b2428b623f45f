"""Sends a run's settings, rows and videos to Weights & Biases, through a process of its own.

Whatever happens to the connection, or to wandb, happens to that process and not to the run.
"""

import hashlib
import json
import logging
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.spec import LEARNER
from train_procgen.storage.logs import STEPS
from train_procgen.storage.record import RunRecord

log = logging.getLogger(__name__)
_RELAY = "from train_procgen.storage.wandb_relay import main; main()"
_PACKAGE_HOME = Path(__file__).parents[2]  # in a fork's folder, Python would import the fork
_PATIENCE_SECONDS = 30


def require_wandb() -> None:
    found = find_spec("wandb")
    if not (found and found.origin):  # without an origin it is a mere folder named wandb
        raise UsageError(
            "--wandb_project needs the wandb extra: pip install '.[wandb]', or pass "
            "--wandb_project none"
        )


def _digest(text: object) -> str:
    return hashlib.sha256(str(text).encode(errors="replace")).hexdigest()[:16]


class WandbLink:
    def __init__(self, folder: Path, record: RunRecord) -> None:
        self._output, config = folder / "wandb.log", record.spec.config
        self._relay: subprocess.Popen[bytes] | None = None
        first = f"{record.launches[0].time} {config.seed} {folder.resolve()}"
        start = {
            "project": config.wandb_project,
            "id": _digest(first),  # a resume keeps it
            "name": folder.resolve().name,
            "dir": str(folder.resolve()),
            "config": record.spec.settings,
        }
        try:
            with self._output.open("ab") as output:
                self._relay = subprocess.Popen(
                    [
                        sys.executable,
                        "-c",
                        f"import sys; sys.path[0] = sys.argv[1]; {_RELAY}",
                        _PACKAGE_HOME,
                    ],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # a Ctrl-C that stops the run lets it finish
                )
        except OSError as error:
            log.warning(f"wandb did not start, and the run goes on without it: {error}")
        marker = folder.resolve() / "wandb" / f"logged-{start['id']}-{_digest(start['project'])}"
        self._send({"start": start, "clock": STEPS, "marker": str(marker)})

    def log(self, rows: Mapping[str, Mapping[str, float]], video: Path | None) -> None:
        row = {
            column if role == LEARNER else f"{role}/{column}": value
            for role, columns in rows.items()
            for column, value in columns.items()
        }
        self._send({"row": row, "video": video and str(video.resolve())})

    def close(self, *, wait: bool) -> None:
        """The relay then finishes by itself, or gives up within a minute."""
        if self._relay and self._relay.stdin:
            self._relay.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                if not self._relay.wait(_PATIENCE_SECONDS if wait else 0):
                    return
            if wait:
                log.warning(f"wandb may not have all of this run: see {self._output}")

    def _send(self, message: Mapping[str, Any]) -> None:
        if self._relay and self._relay.stdin:
            try:
                self._relay.stdin.write(json.dumps(message).encode() + b"\n")
            except OSError:
                self._relay = None
                log.warning(f"wandb has stopped, and the run goes on: see {self._output}")
