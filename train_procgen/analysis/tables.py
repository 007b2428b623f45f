"""The results as tables: games by methods for a paper, and plain rows for CSV and JSON."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

from pandas import DataFrame

from train_procgen.analysis.frame import GAP, RUN, SPLITS, TEST, TRAIN, by, name_sources
from train_procgen.analysis.scores import Results, by_game
from train_procgen.analysis.statistics import Estimate
from train_procgen.arrays import Array

Row = dict[str, Any]
_LETTERS = 18  # in a line of a method's name in LaTeX
_TITLES = {
    TRAIN: "Return on training levels",
    TEST: "Return on test levels",
    GAP: "Generalisation gap",
}
_LATEX = r"""% {caption}
% Compile this file alone, or \input it into a table of your paper. It uses booktabs if you load it.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\finishtable{{}}\else
  \documentclass{{article}}\usepackage[papersize={{{width}cm,{height}cm}},margin=1cm]{{geometry}}
  \usepackage{{booktabs}}
  \def\finishtable{{\end{{document}}}}\begin{{document}}\pagestyle{{empty}}\noindent\fi
\providecommand{{\toprule}}{{\hline}}\providecommand{{\midrule}}{{\hline}}%
\providecommand{{\bottomrule}}{{\hline}}%
\begin{{tabular}}{{l{columns}}}
\toprule
{body}
\bottomrule
\end{{tabular}}%
\finishtable
"""


@dataclass(frozen=True)
class Table:
    """The paper's table of one split. A cell's interval, if it has one, follows a line break."""

    caption: str
    header: list[str]
    blocks: list[list[list[str]]]  # of rows, with a rule between two blocks

    def markdown(self) -> str:
        def line(cells: list[str], text: int) -> str:
            safe = [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell) for cell in cells[:text]]
            return f"| {' | '.join(safe + cells[text:])} |".replace("\n", " ")

        rule = f"| --- |{' ---: |' * (len(self.header) - 1)}"
        rows = [line(row, 1) for block in self.blocks for row in block]
        return "\n".join([line(self.header, len(self.header)), rule, *rows, "", self.caption, ""])

    def latex(self) -> str:
        from pylatexenc.latexencode import unicode_to_latex

        def text(words: str) -> str:
            escaped = unicode_to_latex(
                words, unknown_char_policy="unihex", unknown_char_warning=False
            )
            return str(escaped).replace("|", r"\textbar{}")

        def lines(row: list[str]) -> str:
            """An interval goes in small type beneath its value, which keeps the columns narrow."""
            cells = [re.sub(r"-(?=\d)", "$-$", c).replace("±", r"$\pm$") for c in row[1:]]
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
        page = {"width": 12 + 4 * methods, "height": 8 + rows // 2}  # of the file on its own
        caption = self.caption.replace("±", "+-")
        return _LATEX.format(caption=caption, columns="c" * methods, body=body, **page)


def wrap(label: str, width: int) -> str:
    """Break a name into lines, at spaces and also after the -, _ and / of a path."""
    wrapper = textwrap.TextWrapper(width, break_on_hyphens=False)
    wrapper.wordsep_simple_re = re.compile(r"(\s+|(?<=[-_/]))")
    return wrapper.fill(label)


def make_table(results: Results, split: str) -> Table:
    """Tabulate one split: a row per game, then the aggregates, the comparisons and the sizes."""
    scores, aggregates, comparisons = results.of(split)
    groups = by(scores, "group")
    columns = [by_game(its) for its in groups.values()]
    usual = [_usual_count(column) for column in columns]
    games = [
        [game, *(_over_seeds(c.get(game), n) for c, n in zip(columns, usual, strict=True))]
        for game in sorted(set(scores.game))
    ]
    sizes = [["runs", *map(str, usual)], ["steps", *map(_steps, groups.values())]]
    if len(set(map(tuple, columns))) > 1:
        sizes.insert(0, ["games", *(str(len(column)) for column in columns)])
    against = comparisons.assign(measure=comparisons.measure + " over " + comparisons.baseline)
    blocks = [games, _estimates(aggregates, list(groups)), _estimates(against, list(groups)), sizes]

    sources = name_sources(scores.measured_by)
    caption = f"{_TITLES[split]}, from {sources}: the mean ± the standard deviation over runs."
    if len(aggregates):
        caption += " Aggregates are of normalised returns, with 95% stratified bootstrap intervals."
    return Table(caption, ["game", *groups], [block for block in blocks if block])


def _usual_count(games: dict[str, Array]) -> int:
    counts = Counter(len(scores) for scores in games.values() if len(scores))
    return counts.most_common(1)[0][0] if counts else 0


def _over_seeds(scores: Array | None, usual_count: int) -> str:
    if scores is None or not len(scores):
        return "-"
    deviation = f" ± {scores.std(ddof=1):.2f}" if len(scores) > 1 else ""
    count = f" ({len(scores)} run{'s' * (len(scores) > 1)})" if len(scores) != usual_count else ""
    return f"{scores.mean():.2f}{deviation}{count}"


def _estimates(estimates: DataFrame, groups: list[str]) -> list[list[str]]:
    """A row of the table for each measure, with a cell for each group."""
    cells: dict[str, dict[str, str]] = {}
    for row in estimates.itertuples():
        interval = "" if row.low is None else f"\n[{row.low:.3f}, {row.high:.3f}]"
        cells.setdefault(row.measure, {})[row.group] = f"{row.value:.3f}{interval}"
    return [[name, *(its.get(group, "-") for group in groups)] for name, its in cells.items()]


def _steps(scores: DataFrame) -> str:
    ends = dict.fromkeys([scores.steps.min(), scores.steps.max()])
    return " to ".join(f"{steps:,}" for steps in ends)


def rows_by_game(results: Results) -> list[Row]:
    """For each group, a row per game in raw returns, and two over all games in normalised ones."""
    rows = []
    for name, group in by(results.scores, "group").items():
        for game, scores in by(group, "game").items():
            known = {split: by_game(its)[game] for split, its in by(scores, "split").items()}
            ranges = {s: Estimate(v.mean(), v.min(), v.max()) for s, v in known.items() if len(v)}
            deviations = {s: v.std(ddof=1) for s, v in known.items() if len(v) > 1}
            rows.append(_summary(scores, game, "return", ranges, deviations))
        aggregates = results.aggregates[results.aggregates.group == name]
        for measure in ("mean", "IQM") if group.normalisable.all() else ():
            found = aggregates[aggregates.measure == measure].itertuples()
            intervals = {row.split: Estimate(row.value, row.low, row.high) for row in found}
            rows.append(_summary(group, "all", f"normalised {measure.lower()}", intervals, {}))
    return rows


def _summary(
    scores: DataFrame, game: str, measure: str, found: dict[str, Estimate], deviations: Row
) -> Row:
    """One row about `scores`. `found` and `deviations` are by split, and may lack some."""
    row = {"group": scores.group.iloc[0], "game": game, "measure": measure}
    row["runs"] = len(scores) // len(SPLITS)
    row["steps"] = int(scores.steps.iloc[0]) if scores.steps.nunique() == 1 else None
    for split in SPLITS:
        value, low, high = found.get(split, Estimate(None))
        row |= {split: value, f"{split}_low": low, f"{split}_high": high}
    row |= {f"{split}_std": deviations.get(split) for split in SPLITS}
    row |= {f"{split}_runs": int(scores.value[scores.split == split].count()) for split in SPLITS}
    return row | {"source": scores.measured_by.iloc[0]}


def rows_by_run(scores: DataFrame) -> list[Row]:
    """A row per run, with its scores in raw and in normalised returns."""
    by_split = by(scores.set_index(RUN, drop=False), "split")
    table = by_split[TRAIN][["group", "game", "seed", "run", "steps", "measured_by"]].assign(
        **{split: its.value for split, its in by_split.items()},
        **{f"normalised_{split}": its.normalised for split, its in by_split.items()},
    )
    table = table.rename(columns={"measured_by": "source"}).astype(object)
    rows: list[Row] = table.where(table.notna(), None).to_dict("records")
    return rows
