"""Derives a command line from groups of options."""

import argparse
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from train_procgen.errors import UsageError
from train_procgen.settings.kinds import (
    Listed,
    Repeated,
    Several,
    Switch,
    Truth,
    require_utf8,
    spell,
)
from train_procgen.settings.options import Options, convert, options_of
from train_procgen.settings.resolve import combine
from train_procgen.settings.spelling import nearest
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.settings_file import layers_of


class Flags(argparse.ArgumentParser):
    """A parser whose `read` returns only the flags that were typed.

    Presets and stored runs can then fill in the rest.
    """

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            prog=f"train-procgen {command}",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            conflict_handler="resolve",  # a user's copy of a built-in algorithm has its options
        )
        self.usage = "%(prog)s [options]"
        self._needs_path = False
        self._fields: dict[str, dataclasses.Field[Any]] = {}
        # argparse takes -1e-3 and -inf for flags, and would then complain of a missing value.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)

    def add_paths(self, usage: str, help: str) -> None:
        self.usage = f"%(prog)s {usage} [options]"
        self._needs_path = usage.startswith("PATH")
        self.add_argument("paths", nargs="*", metavar="PATH", help=help, default=[])

    def add_group(self, options: type[Options], inherited: bool = False) -> None:
        title = (options.__doc__ or "").splitlines()[0].rstrip(".")
        self.add_options(title, dataclasses.fields(options), inherited)

    def add_users_options(self, arguments: Sequence[str]) -> None:
        """Add the options of the parts that `arguments` name. This imports the user's code."""
        typed = vars(self.parse_known_args([a for a in arguments if a not in ("-h", "--help")])[0])
        checked = {n: convert(self._fields[n], value) for n, value in typed.items() if n != "paths"}
        for kind in UserCode(combine(layers_of(checked))).parts:
            new = [f for name, f in options_of(kind).items() if self._fields.get(name) is not f]
            new = [f for f in new if not (self._needs_path and f.name in self._fields)]  # ours wins
            self.add_options(kind.__name__, new, inherited=self._needs_path)

    def add_options(
        self, title: str, fields: Iterable[dataclasses.Field[Any]], inherited: bool = False
    ) -> None:
        group = self.add_argument_group(
            f"{title} (by default as in the run)" if inherited else title
        )
        for field in fields:
            self._fields[field.name] = field
            kind, text = field.metadata["kind"], field.metadata["help"]
            names = [f"--{name}" for name in (field.name, field.metadata["alias"]) if name]
            if isinstance(kind, Switch):
                group.add_argument(*names, action="store_true", help=text)
                continue
            if field.default is not None and not inherited:
                text += f" (default: {spell(field.default)})"
            shape: dict[str, Any] = {"nargs": "+"} if isinstance(kind, Several) else {}
            if isinstance(kind, Listed) and kind.repeatable:
                shape["action"] = "extend"
            if isinstance(kind, Repeated):
                shape = {"action": "append"}
            if isinstance(kind, Truth):
                shape = {"nargs": "?", "const": True}
            group.add_argument(*names, metavar=kind.metavar, help=text.replace("%", "%%"), **shape)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        typed, extra = self.parse_known_args(arguments)
        given = vars(typed)
        for word in extra:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                names = [name.lstrip("-") for name in self._option_string_actions]
                hint = nearest(flag.lstrip("-"), names, prefix="--") or " (see --help)"
                raise UsageError(f"unknown flag {flag}{hint}")
            if "paths" not in given:
                raise UsageError(f"{word} belongs to no flag (see --help)")
            given["paths"].append(word)
        for name in given:  # first, as a flag may have taken the path
            if name != "paths":
                given[name] = convert(self._fields[name], given[name])
        for path in given.get("paths", ()):
            require_utf8(path)
        if self._needs_path and not given["paths"]:
            raise UsageError("give the path of a run folder or a checkpoint (see --help)")
        return given

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)
