"""The ranges by which returns are normalized: Procgen's, or those of the user's file."""

from pathlib import Path

import numpy as np
from pandas import DataFrame, Series

from train_procgen.analysis.csv_file import find, key, open_csv
from train_procgen.analysis.frame import RUN, by
from train_procgen.errors import UsageError
from train_procgen.settings.games import GAMES, game_named, score_range
from train_procgen.settings.spelling import nearest
from train_procgen.settings.user_code import is_gymnasium_id

Ranges = dict[str, tuple[float, float]]  # by game
_LAYOUT = "Write CSV, with the header game,low,high and rows such as jumper,3,10"


def read_ranges(path: Path) -> Ranges:
    ranges: Ranges = {}
    try:
        file = open_csv(path, ["game"], "Name one column game")
        game, *ends = (find(file.header, [name]) or "" for name in ("game", "low", "high"))
        if not all(ends) or file.body.empty:
            raise UsageError("it needs the columns low and high, and a row")
        table = file.parse(ends, text=[game]).rename(columns=key)
        for line, text, low, high in table[["game", "low", "high"]].itertuples():
            if not ((name := game_named(text)) in GAMES or is_gymnasium_id(name)):
                raise UsageError(f"line {line}: {text!r} is not a game{nearest(text, GAMES)}")
            if name in ranges or not low < high:
                raise UsageError(f"line {line}: give {name} once, with a low below its high")
            ranges[name] = low, high
    except UsageError as error:
        raise UsageError(f"cannot read --ranges {path}: {error}. {_LAYOUT}") from None
    return ranges


def with_ranges(rows: DataFrame, own: Ranges) -> DataFrame:
    """Add each row's range, which is nan if there is none. The `own` ranges come first."""
    rows = rows.assign(range_low=np.nan, range_high=np.nan)
    for game, its in by(rows, "scoring_game").items():
        if game in own and its.scoring_mode.nunique() > 1:
            raise UsageError(f"--ranges has one range for {game}, and its runs have several modes")
        for mode, same in by(its.fillna({"scoring_mode": ""}), "scoring_mode").items():
            if ends := own.get(game) or score_range(game, mode):
                rows.loc[same.index, ["range_low", "range_high"]] = ends
    return rows


def normalize(rows: DataFrame) -> Series:
    return (rows.value - rows.range_low) / (rows.range_high - rows.range_low)


def require_ranges(rows: DataFrame) -> None:
    """Refuse runs whose returns cannot be normalized."""
    if len(lacking := rows[rows.range_low.isna()].drop_duplicates(RUN)):
        run = lacking.iloc[0]
        advice = "Leave it out" if run.scoring_mode else "Give --distribution_mode"
        raise UsageError(
            "normalized returns are defined for single Procgen games in easy or hard mode, but "
            f"{run.run} is {run.game} in {run.scoring_mode or 'an unknown'} mode. {advice}, or "
            "give --ranges"
        )
