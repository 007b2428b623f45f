"""The program that passes a WandbLink's messages, a JSON line each, on to wandb."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

_CONNECT_SECONDS, _FINISH_SECONDS = 15, 60
_EXIT_OFFLINE = 3


def main() -> None:
    messages: SimpleQueue[Any] = SimpleQueue()
    # Reading never waits for the network, so the run never waits for a full pipe.
    threading.Thread(target=_read, args=[messages], daemon=True).start()
    os.environ.setdefault("WANDB_INIT_TIMEOUT", str(_CONNECT_SECONDS))
    import wandb

    first, code = messages.get(), 0
    settings = {"console": "off"}
    try:
        run = wandb.init(**first["start"], resume="allow", settings=settings)
    except Exception as error:  # no network, no login, or a server's refusal
        print(f"logging offline, for `wandb sync` to upload later: {error}", flush=True)
        run, code = wandb.init(**first["start"], mode="offline", settings=settings), _EXIT_OFFLINE
    run.define_metric("*", step_metric=first["clock"])
    # wandb cannot take rows back, so a resume must not send the steps that it computes again.
    marker = Path(first["marker"])
    marker.parent.mkdir(exist_ok=True)
    logged = int(marker.read_text() or 0) if marker.exists() else 0
    for message in iter(messages.get, None):
        if (step := int(message["row"][first["clock"]])) <= logged:
            continue
        video = {"video": wandb.Video(message["video"], format="mp4")} if message["video"] else {}
        run.log(message["row"] | video)
        marker.write_text(str(step))
    run.finish()
    sys.exit(code)


def _read(messages: SimpleQueue[Any]) -> None:
    try:
        for line in sys.stdin:
            messages.put(json.loads(line))
    finally:
        messages.put(None)
        signal.alarm(_FINISH_SECONDS)
