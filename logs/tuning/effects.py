"""Prints each ingredient's effect in a factorial design: python effects.py half mirror

An ingredient is a setting that has two values among the runs. Its effect is the change in the
normalized test score from one value to the other, by least squares with a constant for each game.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas

NOT_INGREDIENTS = {"env_name", "label", "log_dir", "code", "global_timesteps", "timesteps_per_proc"}


def read_run(folder):
    """Return the run's settings as text, and its normalized test score."""
    settings = json.loads((folder / "config.json").read_text())["settings"]
    results = json.loads((folder / "evaluations.json").read_text())["results"]
    [score] = [result["normalized_return"] for result in results if result["levels"] == "test"]
    return {name: str(value) for name, value in settings.items()}, score


def main(tops):
    folders = [file.parent for top in tops for file in Path(top).rglob("evaluations.json")]
    settings, scores = zip(*map(read_run, sorted(folders)), strict=True)
    runs, scores = pandas.DataFrame(settings), pandas.Series(scores)
    names = [name for name in runs if name not in NOT_INGREDIENTS and runs[name].nunique() == 2]
    ingredients = pandas.get_dummies(runs[names], prefix_sep=" ", drop_first=True, dtype=float)
    design = ingredients.join(pandas.get_dummies(runs.env_name, dtype=float)).to_numpy()
    effects, _, rank, _ = np.linalg.lstsq(design, scores, rcond=None)
    if rank < design.shape[1] or len(runs) == rank:
        sys.exit("too few runs have been evaluated to tell the ingredients apart from the noise")
    variance = np.sum((scores - design @ effects) ** 2) / (len(runs) - rank)
    errors = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))

    table = pandas.DataFrame({"effect": effects, "standard error": errors})[: len(names)]
    table.index = ingredients.columns
    for game, own in ingredients.groupby(runs.env_name):
        table[game] = [scores.groupby(own[name]).mean().diff().iloc[-1] for name in own]
    print(table.round(3).to_string())


if __name__ == "__main__":
    main(sys.argv[1:])
