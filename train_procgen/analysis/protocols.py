"""How stored evaluations were played. A table holds one protocol, and its caption states it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pandas import DataFrame

from train_procgen.analysis.frame import EVALUATIONS, by, listed
from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import STEP_CAP
from train_procgen.settings.games import scoring_mode
from train_procgen.settings.kinds import spell
from train_procgen.settings.protocol import Protocol
from train_procgen.settings.training import TrainConfig

_CHOOSE_LEVELS = ("levels", "start_level", "num_levels")


class Aspect(NamedTuple):
    """One thing in which evaluations may differ: an option, an add-on, or an add-on's code."""

    name: str
    kind: Literal["option", "addon", "code"] = "option"

    def __str__(self) -> str:
        return {"option": "", "addon": "the add-on ", "code": "the code of "}[self.kind] + self.name


Facts = dict[Aspect, Any]


@dataclass(frozen=True)
class Played:
    """An evaluation's protocol, in relation to the run that it scored."""

    protocol: Protocol  # without its seed, and without game options that the run has anyway
    env: EnvConfig  # the game that was played
    trained: Facts  # the wrappers that the run was trained inside, and their options
    keeps_levels: bool  # whether the run's seeds give the levels that it was trained on
    greedy: bool  # whether the agent takes its best action in any evaluation
    flags: list[str] = field(compare=False)  # those of the evaluate command that repeat it

    @classmethod
    def of(cls, entry: dict[str, Any], run: TrainConfig) -> "Played":
        given, wrappers = entry["protocol"].game_options, run.evaluation_addons or ()
        changed = {n: v for n, v in given.items() if n in _CHOOSE_LEVELS or v != getattr(run, n)}
        env = EnvConfig.pick(vars(run) | entry)
        trained = _facts(wrappers, (wrappers and run.part_options) or {})
        protocol = replace(entry["protocol"], seed=None, game_options=changed)
        keeps_levels, flags = not env.changes_levels_of(run), entry["protocol"].as_flags()
        return cls(protocol, env, trained, keeps_levels, "greedy" in entry, flags)

    def __hash__(self) -> int:
        return hash(self.env)

    @property
    def changes_the_task(self) -> bool:
        """Whether the evaluation changed the levels, game options or wrappers of its run."""
        has_more = any(Aspect(name, "addon") not in self.trained for name in self.protocol.addons)
        return has_more or bool(self.protocol.game_options)

    def facts(self, game_options: Iterable[str]) -> Facts:
        """All that must agree within a table, in which some evaluation has these `game_options`."""
        protocol, played = self.protocol, vars(self.env) | self.protocol.game_options
        general = {n: vars(protocol)[n] for n in ("episodes", "max_steps", "deterministic")}
        facts = _facts((), {name: value for name, value in general.items() if value})
        facts |= _facts(protocol.addons, protocol.addon_options)
        facts |= {Aspect(name, "code"): digest for name, digest in protocol.addon_code.items()}
        return facts | _facts((), {name: played.get(name) for name in game_options})


def as_played(rows: DataFrame) -> DataFrame:
    """Give each evaluation the game and mode that it was played in, by which it is normalized."""
    rows = rows.copy()
    for played, its in by(rows, "protocol").items():
        rows.loc[its.index, "has_gap"] &= played.keeps_levels
        if played.protocol.game_options:
            rows.loc[its.index, "scoring_mode"] = scoring_mode(vars(played.env))
        if game := played.protocol.game_options.get("env_name"):
            games = its.part.where(its.part != "", game)
            rows.loc[its.index, "scoring_game"], rows.loc[its.index, "has_test"] = games, True
            rows.loc[its.index, "game"] = games + " (trained on " + its.game + ")"
            rows.loc[its.index, "part"] = ""
    # A run on several games gets a row for each, and never counts as a seed of a run on others.
    is_part, is_mixed = rows.part != "", rows.groupby("group").game.transform("nunique") > 1
    rows["group"] = rows.group.mask(is_part & is_mixed, rows.group + ", trained on " + rows.game)
    for column in ("game", "scoring_game"):
        rows[column] = rows[column].mask(is_part, rows.part)
    return rows


def changes_the_task(rows: DataFrame) -> bool:
    return any(played.changes_the_task for played in rows.protocol.dropna().unique())


def require_one_protocol(rows: DataFrame) -> None:
    """Refuse evaluations that differ, unless methods differ only in their own wrappers."""
    played = list(_played(rows).itertuples())
    for first, second in ((a, b) for a in played for b in played):
        are_seeds = (first.group, first.game) == (second.group, second.game)
        for aspect, value in first.facts.items():
            theirs = second.facts.get(aspect, second.trained.get(aspect))
            part = aspect._replace(kind="addon") if aspect.kind == "code" else aspect
            is_own = part in first.trained and (
                part in second.trained or aspect not in second.facts
            )
            if value != theirs and (are_seeds or not is_own):
                raise UsageError(
                    f"a table holds one protocol, but the evaluations differ in {aspect}: "
                    f"{first.run} has {spell(value)}, and {second.run} has {spell(theirs)}. "
                    "Evaluate all runs with the same flags and --store --name NAME, and then give "
                    "--evaluation NAME"
                )


def describe_protocols(scores: DataFrame) -> list[str]:
    """The sentences of a caption about the evaluations among `scores`."""
    by_name = by(scores[scores.source == EVALUATIONS], "evaluation")
    if len(names := by_name.keys() - {""}) < 2:
        return _describe(scores, "Each evaluation") if by_name else []
    return [s for n in by_name if n in names for s in _describe(by_name[n], f"The evaluation {n}")]


def _describe(scores: DataFrame, subject: str) -> list[str]:
    played = _played(scores)
    played["facts"] = [{a: v for a, v in f.items() if a.kind != "code"} for f in played.facts]
    shared = {
        aspect: value
        for aspect, value in played.facts.iloc[0].items()
        if all(facts.get(aspect) == value for facts in played.facts)
    }
    episodes, cap = shared.pop(Aspect("episodes"), None), shared.pop(Aspect("max_steps"), STEP_CAP)
    count = f"{episodes:,} episode{'' if episodes == 1 else 's'}" if episodes else "its episodes"
    sentences = [f"{subject} played {count}{_with(shared)}."]
    if capped := int(scores.capped.sum()):
        sentences.append(f"In all, {capped:,} episode(s) were cut off at the cap of {cap:,} steps.")
    if len(together := scores.group[(scores.source == EVALUATIONS) & (scores.part != "")]):
        sentences.append(f"Each agent of {listed(together)} was trained on all its games at once.")
    if len(greedy := played.group[played.greedy]):
        sentences.append(f"The agents of {listed(greedy)} act greedily.")
    for group, its in by(played, "group").items():
        wrappers = [str(aspect) for own in its.trained for aspect in own if aspect.kind == "addon"]
        others = {
            aspect: value
            for row in its.itertuples()
            for aspect, value in row.facts.items()
            if aspect not in shared and row.trained.get(aspect, value) != value
        }
        if wrappers:
            sentences.append(
                f"{group} was trained inside {listed(wrappers)}, and so is evaluated there"
                f"{_with(others)}."
            )
    return sentences


def _played(rows: DataFrame) -> DataFrame:
    """A row per group, game and protocol, with its `facts` and those that it `trained` with."""
    rows = rows[rows.source == EVALUATIONS].drop_duplicates(["group", "game", "protocol"])
    changed = dict.fromkeys(name for each in rows.protocol for name in each.protocol.game_options)
    return rows[["group", "game", "run"]].assign(
        facts=[each.facts(changed) for each in rows.protocol],
        trained=[each.trained for each in rows.protocol],
        greedy=[each.greedy for each in rows.protocol],
    )


def _facts(addons: Iterable[str], options: Any) -> Facts:
    named: Facts = {Aspect(name, "addon"): True for name in addons}
    return named | {Aspect(name): value for name, value in options.items()}


def _with(facts: Facts) -> str:
    def in_words(aspect: Aspect) -> str:
        if aspect == Aspect("deterministic"):
            return "the most likely actions"
        return str(aspect) if aspect.kind == "addon" else f"{aspect} {spell(facts[aspect])}"

    return f", with {listed(map(in_words, facts))}" if facts else ""
