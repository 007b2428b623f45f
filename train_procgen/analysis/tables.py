"""The results as tables: games by methods for a paper, and plain rows for CSV and JSON."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pandas import DataFrame

from train_procgen.analysis.captions import caption_of
from train_procgen.analysis.frame import GAP, OVERLAP, REPORTED, RUN, TRAIN, by
from train_procgen.analysis.scores import Results
from train_procgen.analysis.statistics import Estimate

Row = dict[str, Any]
_LETTERS = 18  # in a line of a method's name in LaTeX
_LATEX = r"""% {caption}
% Compile this file alone, or \input it into a table of your paper. It uses booktabs if you load it.
% After the \input, \caption{{\procgencaption}} gives the table this caption.
\gdef\procgencaption{{{typeset_caption}}}%
\expandafter\ifx\csname @nodocument\endcsname\relax \def\finishtable{{}}\else
  \documentclass{{article}}\usepackage[papersize={{{width}cm,{height}cm}},margin=1cm]{{geometry}}
  \usepackage{{booktabs}}
  \def\finishtable{{\par\medskip\noindent\procgencaption\end{{document}}}}
  \begin{{document}}\pagestyle{{empty}}\noindent\fi
\providecommand{{\toprule}}{{\hline}}\providecommand{{\midrule}}{{\hline}}%
\providecommand{{\bottomrule}}{{\hline}}%
\begin{{tabular}}{{l{columns}}}
\toprule
{body}
\bottomrule
\end{{tabular}}%
\finishtable
"""


class Best(str):
    """A cell whose number is the best of its row."""


class Spread(NamedTuple):
    """The scores of a group's runs in one game and split. What is not known is None."""

    runs: int
    mean: float | None = None
    deviation: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Table:
    """The paper's table of one split. A cell's interval, if it has one, follows a line break."""

    caption: str
    header: list[str]
    blocks: list[list[list[str]]]  # of rows, with a rule between two blocks

    def markdown(self) -> str:
        def escaped(words: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", words)

        def line(cells: list[str], text: int) -> str:
            safe = [escaped(cell) for cell in cells[:text]]
            numbers = [_bold(cell, "**{}**") for cell in cells[text:]]
            return f"| {' | '.join(safe + numbers)} |".replace("\n", " ")

        rule = f"| --- |{' ---: |' * (len(self.header) - 1)}"
        rows = [line(row, 1) for block in self.blocks for row in block]
        header = line(self.header, len(self.header))
        return "\n".join([header, rule, *rows, "", escaped(self.caption), ""])

    def latex(self) -> str:
        from pylatexenc.latexencode import unicode_to_latex

        def text(words: str) -> str:
            escaped = unicode_to_latex(
                words, unknown_char_policy="unihex", unknown_char_warning=False
            )
            return str(escaped).replace("|", r"\textbar{}")

        def lines(row: list[str]) -> str:
            """An interval goes in small type beneath its value, which keeps the columns narrow."""
            cells = [_bold(cell, r"\textbf{{{}}}").replace("%", r"\%") for cell in row[1:]]
            cells = [re.sub(r"-(?=\d)", "$-$", cell).replace("±", r"$\pm$") for cell in cells]
            values, _, intervals = zip(*(cell.partition("\n") for cell in cells), strict=True)
            name, _, rest = wrap(row[0], _LETTERS + 6).partition("\n")
            first = " & ".join([text(name), *values]) + r" \\"
            small = (rf"{{\scriptsize {each}}}" if each else "" for each in intervals)
            second = " & ".join([rf"\quad {text(' '.join(rest.split()))}" if rest else "", *small])
            return f"{first}[-2pt]\n{second} \\\\" if rest or any(intervals) else first

        def heading(label: str) -> str:
            parts = list(map(text, wrap(label, _LETTERS).split("\n")))
            return parts[0] if len(parts) == 1 else "\\shortstack{" + r"\\{}".join(parts) + "}"

        header = " & ".join(map(heading, self.header)) + r" \\"
        body = "\n\\midrule\n".join([header, *("\n".join(map(lines, b)) for b in self.blocks)])
        methods, rows = len(self.header) - 1, sum(map(len, self.blocks))
        page = {"width": 12 + 4 * methods, "height": 10 + rows * 2 // 3}  # of the file on its own
        captions = {
            "caption": self.caption.replace("±", "+-"),
            "typeset_caption": text(self.caption),
        }
        return _LATEX.format(**captions, columns="c" * methods, body=body, **page)


def _bold(cell: str, form: str) -> str:
    number = cell.split()[0]
    return cell.replace(number, form.format(number), 1) if isinstance(cell, Best) else cell


def wrap(label: str, width: int) -> str:
    """Break a name into lines at its spaces. A long path also breaks after a -, _ or /."""
    is_path = any(len(word) > max(width, 30) for word in label.split())
    wrapper = textwrap.TextWrapper(width, break_on_hyphens=False, break_long_words=False)
    wrapper.wordsep_simple_re = re.compile(r"(\s+|(?<=[-_/]))" if is_path else r"(\s+)")
    return wrapper.fill(label)


def make_table(results: Results, split: str) -> Table:
    """Tabulate one split: a row per game, then the aggregates, the comparisons and the sizes."""
    scores, aggregates, comparisons = results.of(split)
    aggregates = aggregates[aggregates.games.map(len) > 1]  # of one game, they would only repeat it
    groups = by(scores, "group")
    columns = [{g: _spread(runs) for g, runs in by(its, "game").items()} for its in groups.values()]
    usual = [_usual_count(column) for column in columns]
    form, best = ("{:.1%}", None) if split == OVERLAP else ("{:.2f}", min if split == GAP else max)
    games = []
    for game in sorted(set(scores.game)):
        spreads = [column.get(game, Spread(0)) for column in columns]
        cells = [_over_seeds(each, n, form) for each, n in zip(spreads, usual, strict=True)]
        games.append([game, *_with_best(cells, [each.mean for each in spreads], best, 2)])
    sizes = [["runs", *map(str, usual)], ["steps", *map(_steps, groups.values())]]
    if len(set(map(frozenset, columns))) > 1:
        sizes.insert(0, ["games", *(str(len(column)) for column in columns)])

    summaries = _estimates(aggregates, list(groups))
    for row in summaries:  # an aggregate has a best only if all groups have it, of the same games
        if best and "-" not in row and len(set(map(frozenset, aggregates.games))) == 1:
            values = aggregates.value[aggregates.measure == row[0]].tolist()
            row[1:] = _with_best(row[1:], values, min if row[0] == "optimality gap" else best, 3)
    against = comparisons.assign(measure=comparisons.measure + " over " + comparisons.baseline)
    blocks = [games, summaries, _estimates(against, list(groups)), sizes]
    caption = caption_of(scores, has_aggregates=bool(summaries or len(against)))
    return Table(caption, ["game", *groups], [block for block in blocks if block])


def _spread(scores: DataFrame) -> Spread:
    values = scores.value.dropna().to_numpy()
    if not len(values):
        return Spread(0)
    if scores.summarized.notna().any():
        runs, deviation = int(scores.summarized.iloc[0]), scores.deviation.dropna()
        return Spread(runs, values[0], next(iter(deviation), None))
    deviation = values.std(ddof=1) if len(values) > 1 else None
    return Spread(len(values), values.mean(), deviation, values.min(), values.max())


def _usual_count(games: Mapping[str, Spread]) -> int:
    counts = Counter(spread.runs for spread in games.values() if spread.runs)
    return counts.most_common(1)[0][0] if counts else 0


def _over_seeds(spread: Spread, usual_count: int, form: str) -> str:
    if not (runs := spread.runs):
        return "-"
    deviation = "" if spread.deviation is None else f" ± {form.format(spread.deviation)}"
    count = f" ({runs} run{'s' if runs > 1 else ''})" if runs != usual_count else ""
    return f"{form.format(spread.mean)}{deviation}{count}"


def _with_best(
    cells: list[str], values: list[Any], best: Callable[..., float] | None, digits: int
) -> list[str]:
    """Mark the cells whose value, to the printed `digits`, is the `best` of at least two."""
    numbers = {
        i: round(float(value), digits) for i, value in enumerate(values) if value is not None
    }
    if not best or len(numbers) < 2:
        return cells
    return [Best(c) if numbers.get(i) == best(numbers.values()) else c for i, c in enumerate(cells)]


def _estimates(estimates: DataFrame, groups: list[str]) -> list[list[str]]:
    """A row of the table for each measure, with a cell for each group."""
    cells: dict[str, dict[str, str]] = {}
    for row in estimates.itertuples():
        interval = "" if row.low is None else f"\n[{row.low:.3f}, {row.high:.3f}]"
        cells.setdefault(row.measure, {})[row.group] = f"{row.value:.3f}{interval}"
    return [[name, *(its.get(group, "-") for group in groups)] for name, its in cells.items()]


def _steps(scores: DataFrame) -> str:
    ends = scores.steps.agg(["min", "max"]).dropna().unique()
    return " to ".join(f"{steps:,.0f}" for steps in ends) or "-"


def rows_by_game(results: Results) -> list[Row]:
    """For each group, a row per game in raw returns, and two over all games in normalized ones."""
    rows = []
    for name, group in by(results.scores, "group").items():
        games = {
            game: (scores, {split: _spread(its) for split, its in by(scores, "split").items()})
            for game, scores in by(group, "game").items()
        }
        rows += [_summary(its, game, "return", spreads) for game, (its, spreads) in games.items()]
        aggregates = results.aggregates[results.aggregates.group == name]
        for measure in ("mean", "IQM") if group.normalizable.all() else ():
            found = aggregates[aggregates.measure == measure].itertuples()
            estimates = {row.split: Estimate(row.value, row.low, row.high) for row in found}
            overall = {}
            for split in group.split.unique():
                value, low, high = estimates.get(split, Estimate(None))
                runs = sum(spreads[split].runs for _, spreads in games.values())
                overall[split] = Spread(runs, value, None, low, high)
            rows.append(_summary(group, "all", f"normalised {measure.lower()}", overall))
    return rows


def _summary(scores: DataFrame, game: str, measure: str, spreads: dict[str, Spread]) -> Row:
    """One row about `scores`, whose `spreads` are by split."""
    row = {"group": scores.group.iloc[0], "game": game, "measure": measure}
    row["runs"] = int(scores.summarized.fillna(1).sum()) // len(spreads)
    row["steps"] = int(scores.steps.iloc[0]) if scores.steps.nunique() == 1 else None
    for split, its in spreads.items():
        row |= {split: its.mean, f"{split}_low": its.low, f"{split}_high": its.high}
    row |= {f"{split}_std": its.deviation for split, its in spreads.items()}
    row |= {f"{split}_runs": its.runs for split, its in spreads.items()}
    return row | {"source": scores.measured_by.iloc[0]}


def rows_by_run(scores: DataFrame) -> list[Row]:
    """A row per run, with its scores in raw and in normalized returns."""
    scores = scores[scores.measured_by != REPORTED].astype({"steps": int})
    by_split = by(scores.set_index(RUN, drop=False), "split")
    table = by_split[TRAIN][["group", "game", "seed", "run", "steps", "measured_by"]].assign(
        **{split: its.value for split, its in by_split.items()},
        **{f"normalised_{s}": its.normalized for s, its in by_split.items() if s != OVERLAP},
    )
    table = table.rename(columns={"measured_by": "source"}).astype(object)
    rows: list[Row] = table.where(table.notna(), None).to_dict("records")
    return rows
