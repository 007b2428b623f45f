"""The paper's table: games by methods, with the aggregates beneath, as text, Markdown or LaTeX."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from train_procgen.analysis.scores import COMPARISONS, Comparison, Scores
from train_procgen.analysis.series import GAP, TEST, TRAIN
from train_procgen.analysis.statistics import AGGREGATES, Estimate
from train_procgen.cli.screen import wrap

_LETTERS = 18  # in a line of a method's name in LaTeX
_TITLES = {
    TRAIN: "Return on training levels",
    TEST: "Return on test levels",
    GAP: "Generalisation gap",
}
_LATEX = r"""% {about}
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
    """A cell's interval, if it has one, follows a line break."""

    about: str
    header: list[str]
    blocks: list[list[list[str]]]  # of rows, with a rule between two blocks

    def markdown(self) -> str:
        def line(cells: list[str], text: int) -> str:
            safe = [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell) for cell in cells[:text]]
            return f"| {' | '.join(safe + cells[text:])} |".replace("\n", " ")

        rule = f"| --- |{' ---: |' * (len(self.header) - 1)}"
        rows = [line(row, 1) for block in self.blocks for row in block]
        return "\n".join([line(self.header, len(self.header)), rule, *rows, "", self.about, ""])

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
        about = self.about.replace("±", "+-")
        return _LATEX.format(about=about, columns="c" * methods, body=body, **page)


def make_table(everyone: Sequence[Scores], compared: Sequence[Comparison], split: str) -> Table:
    games = sorted({game for scores in everyone for game in scores.steps})
    usual = [_usual_count(scores, split) for scores in everyone]
    by_game = [
        [game, *(_over_seeds(s, game, split, n) for s, n in zip(everyone, usual, strict=True))]
        for game in games
    ]
    aggregates = [
        [name, *(_with_interval(scores.aggregates[split].get(name)) for scores in everyone)]
        for name in AGGREGATES
        if any(name in scores.aggregates[split] for scores in everyone)
    ]
    own = {each.label: each for each in compared if each.split == split}
    against = [
        [
            f"{name} over {compared[0].baseline}",
            *(
                _with_interval(own[s.label].estimates[name] if s.label in own else None)
                for s in everyone
            ),
        ]
        for name in (COMPARISONS if own else ())
    ]
    facts = [["runs", *map(str, usual)], ["steps", *map(_steps, everyone)]]
    if len({tuple(scores.steps) for scores in everyone}) > 1:
        facts.insert(0, ["games", *(str(len(scores.steps)) for scores in everyone)])
    sources = " and from ".join(dict.fromkeys(scores.group.source for scores in everyone))
    about = f"{_TITLES[split]}, from {sources}: the mean ± the standard deviation over runs."
    if aggregates:
        about += " Aggregates are of normalised returns, with 95% stratified bootstrap intervals."
    blocks = [block for block in (by_game, aggregates, against, facts) if block]
    return Table(about, ["game", *(scores.label for scores in everyone)], blocks)


def _usual_count(scores: Scores, split: str) -> int:
    counts = Counter(filter(None, (len(scores.known(game, split)) for game in scores.steps)))
    return counts.most_common(1)[0][0] if counts else 0


def _over_seeds(scores: Scores, game: str, split: str, usual_count: int) -> str:
    if not len(known := scores.known(game, split)):
        return "-"
    deviation = f" ± {known.std(ddof=1):.2f}" if len(known) > 1 else ""
    count = f" ({len(known)} run{'s' * (len(known) > 1)})" if len(known) != usual_count else ""
    return f"{known.mean():.2f}{deviation}{count}"


def _with_interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    interval = "" if estimate.low is None else f"\n[{estimate.low:.3f}, {estimate.high:.3f}]"
    return f"{estimate.value:.3f}{interval}"


def _steps(scores: Scores) -> str:
    ends = sorted(set(scores.steps.values()))
    return " to ".join(f"{steps:,}" for steps in dict.fromkeys([ends[0], ends[-1]]))
