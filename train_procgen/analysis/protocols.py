"""How stored evaluations were played. A table holds one protocol, and its caption states it.

A row's `protocol` is JSON with the keys of `storage.evaluations.PROTOCOL` but for the seed, and:

    game_options  only those that differ from the run's own, and any that choose the levels
    played        the options of the game that was played, whether they were changed or not
    wrappers      the add-ons whose wrappers the run was trained inside
    own_options   the options of the run's add-ons, if it has such wrappers
"""

import json
from collections.abc import Iterable
from typing import Any

from pandas import DataFrame

from train_procgen.analysis.frame import EVALUATIONS, by, listed, spell
from train_procgen.errors import UsageError
from train_procgen.settings.evaluation import STEP_CAP
from train_procgen.settings.games import scoring_mode

Facts = dict[str, Any]
_ADDON, _CODE = "the add-on ", "the code of "


def as_played(rows: DataFrame) -> DataFrame:
    """Give each evaluation the game and mode that it was played in, by which it is normalized."""
    rows = rows.copy()
    for text, its in by(rows, "protocol").items():
        if (protocol := json.loads(text))["game_options"]:
            played = protocol["played"]
            rows.loc[its.index, "scoring_mode"] = scoring_mode(played)
            rows.loc[its.index, "has_gap"] &= not played.get("use_sequential_levels")
            if game := protocol["game_options"].get("env_name"):
                rows.loc[its.index, "scoring_game"] = game
                rows.loc[its.index, "game"] = f"{game} (trained on " + its.game + ")"
    return rows


def changes_the_task(rows: DataFrame) -> bool:
    """Whether an evaluation changed the levels, game options or wrappers of its run."""
    protocols = map(json.loads, rows.protocol.dropna().unique())
    return any(
        p.get("game_options") or {*p.get("addons", ())} - {*p.get("wrappers", ())}
        for p in protocols
    )


def require_one_protocol(rows: DataFrame) -> None:
    """Refuse evaluations that differ, unless methods differ only in their own wrappers."""
    played = _played(rows)
    for first, second in ((a, b) for a in played.itertuples() for b in played.itertuples()):
        are_seeds = (first.group, first.game) == (second.group, second.game)
        for name, value in first.facts.items():
            theirs = second.facts.get(name, second.trained.get(name))
            part = name.replace(_CODE, _ADDON)
            is_own = part in first.trained and (part in second.trained or name not in second.facts)
            if value != theirs and (are_seeds or not is_own):
                raise UsageError(
                    f"a table holds one protocol, but the evaluations differ in {name}: "
                    f"{first.run} has {spell(value)}, and {second.run} has {spell(theirs)}. "
                    "Evaluate all runs with the same flags and --store --name NAME, and then give "
                    "--evaluation NAME"
                )


def describe_protocol(scores: DataFrame) -> list[str]:
    """The sentences of a caption about the evaluations among `scores`."""
    if (played := _played(scores)).empty:
        return []
    played["facts"] = [{n: v for n, v in f.items() if _CODE not in n} for f in played.facts]
    shared = {
        name: value
        for name, value in played.facts.iloc[0].items()
        if all(facts.get(name) == value for facts in played.facts)
    }
    episodes, cap = shared.pop("episodes", None), shared.pop("max_steps", STEP_CAP)
    count = f"{episodes:,} episode{'s' * (episodes != 1)}" if episodes else "its episodes"
    sentences = [f"Each evaluation played {count}{_with(shared.items())}."]
    if capped := int(scores.capped.sum()):
        sentences.append(f"In all, {capped:,} episode(s) were cut off at the cap of {cap:,} steps.")
    for group, its in by(played, "group").items():
        wrappers = dict.fromkeys(n for own in its.trained for n in own if n.startswith(_ADDON))
        others = {
            name: value
            for row in its.itertuples()
            for name, value in row.facts.items()
            if name not in shared and row.trained.get(name, value) != value
        }
        if wrappers:
            sentences.append(
                f"{group} was trained inside {listed(wrappers)}, and so is evaluated there"
                f"{_with(others.items())}."
            )
    return sentences


def _played(rows: DataFrame) -> DataFrame:
    """A row per group, game and protocol, with its `facts` and those that it `trained` with."""
    played = rows[rows.source == EVALUATIONS].drop_duplicates(["group", "game", "protocol"])
    protocols = list(map(json.loads, played.protocol))
    changed = dict.fromkeys(name for each in protocols for name in each["game_options"])
    return played[["group", "game", "run"]].assign(
        facts=[_facts(protocol, changed) for protocol in protocols],
        trained=[_addons(each["wrappers"]) | each["own_options"] for each in protocols],
    )


def _facts(protocol: Facts, game_options: Iterable[str]) -> Facts:
    general = {n: protocol[n] for n in ("episodes", "max_steps", "deterministic") if n in protocol}
    addons: Facts = _addons(protocol.get("addons", ())) | protocol.get("addon_options", {})
    addons |= {_CODE + name: digest for name, digest in protocol.get("addon_code", {}).items()}
    return general | addons | {name: protocol["played"].get(name) for name in game_options}


def _addons(names: Iterable[str]) -> Facts:
    return {f"{_ADDON}{name}": True for name in names}


def _with(facts: Iterable[tuple[str, Any]]) -> str:
    words = {"deterministic": "the most likely actions"}
    parts = [n if n.startswith(_ADDON) else words.get(n, f"{n} {spell(v)}") for n, v in facts]
    return f", with {listed(parts)}" if parts else ""
