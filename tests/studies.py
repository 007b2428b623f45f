"""Writes run folders with chosen settings and logs, without training."""

import json

import numpy as np

from train_procgen.settings.plan import plan_new_run
from train_procgen.storage.evaluations import store_evaluations
from train_procgen.storage.record import PER_LAUNCH, RunMetadata, write_metadata

BATCH = 16384


def write_run(folder, train=(1,), test=None, *, columns=None, scores=None, launches=(), **settings):
    """`scores` are stored evaluations: the training and the test return, by update."""
    usual = {"env_name": "maze", "distribution_mode": "easy", "num_levels": 200, "seed": 0}
    settings = usual | {"timesteps_per_proc": BATCH * len(train), "precision": "float32"} | settings
    settings = plan_new_run(settings, 1).config.as_dict()
    first = {"from_update": 0, "roles": ["learner"]} | {name: settings[name] for name in PER_LAUNCH}
    launches = [first | launch for launch in launches or [{}]]
    metadata = RunMetadata("train", settings, ["learner"], launches, str(folder))
    folder.mkdir(parents=True)
    write_metadata(folder / "config.json", metadata)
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
        store_evaluations(folder, metadata, results, {"seed": 0})
    return folder


def report_of(folder, *flags):
    """Run graph in `folder`. Return its JSON, and its rows per game by group."""
    from support import call

    result = call("graph", *flags, "--json", "table.json", "--output", "curves.svg", cwd=folder)
    result.json = json.loads((folder / "table.json").read_text())
    result.rows = [row for row in result.json["rows"] if row["measure"] == "return"]
    result.runs = {row["group"]: row["runs"] for row in result.rows}
    result.curves = (folder / "curves.svg").read_text()
    return result
