"""Writes run folders with chosen settings and logs, without training."""

import json

import numpy as np

from train_procgen.settings.resolve import PER_LAUNCH, StoredRun, resolve
from train_procgen.storage.evaluations import store_evaluations
from train_procgen.storage.record import Launch, RunRecord, read_record, write_record
from train_procgen.train import train_flags

BATCH = 16384


def flags_of(line):
    return train_flags().read(line.split())


def new_run(line, ranks=1):
    return resolve([flags_of(line)], ranks)


def resumed(first_line, first_ranks, line, ranks):
    first = new_run(first_line, first_ranks)
    return resolve([flags_of(line)], ranks, StoredRun(first, first))


def record_of(spec, launches=(), run_id="a run"):
    """`launches` are their differences from the plain launch of `spec`."""
    first = {name: getattr(spec.config, name) for name in (*PER_LAUNCH, "precision")}
    first |= {"from_update": 0, "roles": spec.roles}
    return RunRecord("train", spec, tuple(Launch(**first | n) for n in launches or [{}]), run_id)


def write_run(
    folder, train=(1,), test=None, *, columns=None, scores=None, launches=(), ranks=1, **settings
):
    """`scores` are stored evaluations: the training and the test return, by update."""
    usual = {"env_name": "maze", "distribution_mode": "easy", "num_levels": 200, "seed": 0}
    spec = resolve([usual | {"global_timesteps": BATCH * len(train)}, settings], ranks)
    record = record_of(spec, launches, str(folder))
    folder.mkdir(parents=True)
    write_record(folder, record)
    for name, returns, more in (("progress", train, columns or {}), ("progress-test", test, {})):
        if returns is not None:
            updates = np.arange(1, len(returns) + 1)
            table = {"misc/nupdates": updates, "misc/global_timesteps": BATCH * updates}
            table |= {"eprewmean": returns, **more}
            lines = [table, *zip(*table.values(), strict=True)]
            text = "".join(",".join(map(str, line)) + "\n" for line in lines)
            (folder / f"{name}.csv").write_text(text)
    results = [
        {"update": update, "levels": levels, "mean_return": value, "episodes": 1000}
        for update, pair in (scores or {}).items()
        for levels, value in zip(("train", "test"), pair, strict=True)
    ]
    if results:
        store_evaluations(folder, record, results, {"seed": 0}, "default")
    return folder


def store(folder, name, *results, **method):
    """Store one more evaluation. By default a result is of 1,000 test episodes at update 1."""
    usual = {"update": 1, "levels": "test", "episodes": 1000}
    entries = [usual | result for result in results]
    store_evaluations(folder, read_record(folder), entries, {"seed": 0} | method, name)


def report_of(folder, *flags):
    """Run graph in `folder`. Return its JSON, and its rows per game by group."""
    from support import call

    result = call("graph", *flags, "--json", "table.json", "--output", "curves.svg", cwd=folder)
    result.json = json.loads((folder / "table.json").read_text())
    result.rows = [row for row in result.json["rows"] if row["measure"] == "return"]
    result.runs = {row["group"]: row["runs"] for row in result.rows}
    result.caption = result.json["caption"]
    result.curves = (folder / "curves.svg").read_text()
    return result
