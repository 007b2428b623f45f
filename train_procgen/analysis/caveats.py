"""Warns of whatever makes two numbers in the table less comparable than they look."""

from collections.abc import Iterator, Sequence

from train_procgen.analysis.foreign import some_of
from train_procgen.analysis.options import SCORE_UPDATES
from train_procgen.analysis.scores import Scores
from train_procgen.analysis.series import EVALUATIONS, ROLLOUTS, TEST, TRAIN, Run


def caveats(everyone: Sequence[Scores]) -> Iterator[str]:
    for scores in everyone:
        yield from _within(scores)
    logged = [r for s in everyone if s.group.source == ROLLOUTS for r in s.group.all_runs]
    sparse = {run.name: rows for run in logged if (rows := _rows_if_sparse(run))}
    if sparse:
        yield (
            f"warning: a score is the mean of the last {SCORE_UPDATES} updates, and for "
            f"{some_of(list(sparse))} that window holds {min(sparse.values())} row(s)"
        )
    yield from _between(everyone)


def _rows_if_sparse(run: Run) -> int | None:
    """How many rows its score is the mean of, if it logged under half of its last updates."""
    updates = (run.series.get(TRAIN) or run.series[TEST]).updates
    rows = int((updates > updates[-1] - SCORE_UPDATES).sum())
    return rows if rows < min(SCORE_UPDATES / 2, len(updates)) and not run.is_averaged else None


def _within(scores: Scores) -> Iterator[str]:
    games = scores.group.runs
    shortest = [min(runs, key=lambda run: run.end) for runs in games.values()]
    early = [run for run in shortest if any(other.end > run.end for other in games[run.game])]
    if early:
        more = f" So do runs of {len(early) - 1} other game(s)" if len(early) > 1 else ""
        yield (
            f"warning: {early[0].name} ends at {early[0].end:,} steps, before the other runs of "
            f"its group: their mean and their score end there too{'.' * bool(more)}{more}"
        )
    if stale := [run.name for run in scores.group.all_runs if _is_scored_early(run)]:
        yield (
            f"warning: the scores of {some_of(stale)} are of its last evaluation, "
            f"{SCORE_UPDATES} or more updates before its log ends. evaluate --store scores the end"
        )
    tested, count = sum(len(scores.known(g, TEST)) for g in games), len(scores.group.all_runs)
    if 0 < tested < count:
        yield f"warning: only {tested} of the {count} runs of {scores.label} have a test score"


def _is_scored_early(run: Run) -> bool:
    logged, scored = run.measured.get((ROLLOUTS, TRAIN)), run.series.get(TRAIN)
    return bool(logged and scored and logged.updates[-1] - scored.updates[-1] >= SCORE_UPDATES)


def _between(everyone: Sequence[Scores]) -> Iterator[str]:
    games = {game for scores in everyone for game in scores.steps}
    aggregated = [scores for scores in everyone if scores.group.can_normalise()]
    if len({tuple(scores.steps) for scores in aggregated}) > 1:
        lacks = {s.label: ", ".join(sorted(games - s.steps.keys())) for s in aggregated}
        listed = "; ".join(f"{label} lacks {names}" for label, names in lacks.items() if names)
        yield f"warning: the aggregates are over different games, so do not compare them: {listed}"
    ours = [scores for scores in everyone if not scores.group.published]
    for game in sorted(games):
        ends = {scores.label: scores.steps[game] for scores in ours if game in scores.steps}
        if ends and min(ends.values()) < 0.99 * max(ends.values()):
            yield (
                f"warning: on {game}, the methods are scored at {min(ends.values()):,} to "
                f"{max(ends.values()):,} steps. --max_steps lines them up"
            )
            break
    for name in ("distribution_mode", "num_levels"):
        values = {s.group.all_runs[0].setup.get(name): s.label for s in ours if s.group.method}
        if len(values.keys() - {None}) > 1:
            listed = "; ".join(f"{label} has {value}" for value, label in values.items())
            yield f"warning: the methods differ in {name}: {listed}"
    if len(sources := {scores.group.source: scores.label for scores in everyone}) > 1:
        listed = "; ".join(f"{label} from {source}" for source, label in sources.items())
        yield f"warning: the scores are measured in different ways: {listed}"
    runs = [run for s in ours if s.group.source == EVALUATIONS for run in s.group.all_runs]
    names = ("episodes", "deterministic", "max_steps", "addons", "addon_options")
    if differing := [n for n in names if len({str(run.protocol.get(n)) for run in runs}) > 1]:
        yield f"warning: the stored evaluations differ in {', '.join(differing)}"
