"""`Protocol`: how an evaluation was played. Scores are comparable only if theirs are equal."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

PLAYING_FLAGS = ("episodes", "seed", "deterministic", "max_steps")  # these leave the task as it is


@dataclass(frozen=True)
class Protocol:
    episodes: int | None = None
    seed: int | None = None
    deterministic: bool = False
    max_steps: int | None = None
    addons: list[str] = field(default_factory=list)  # those whose wrappers apply
    addon_options: dict[str, Any] = field(default_factory=dict)
    addon_code: dict[str, str | None] = field(default_factory=dict)
    game_options: dict[str, Any] = field(default_factory=dict)  # those that the flags gave

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Protocol":
        """Take the protocol from a stored result, or from the options of an evaluation."""
        own = {f.name: values[f.name] for f in fields(cls) if values.get(f.name) is not None}
        return cls(**json.loads(json.dumps(own)))

    def as_stored(self) -> dict[str, Any]:
        """Whatever is unused is left out."""
        return {name: value for name, value in vars(self).items() if value or name == "seed"}

    def as_flags(self) -> list[str]:
        """The flags with which the evaluate command follows this protocol."""
        values = {name: getattr(self, name) for name in PLAYING_FLAGS} | {"addon": self.addons}
        values = (
            {name: v for name, v in values.items() if v} | self.addon_options | self.game_options
        )
        words = []
        for name, value in values.items():
            typed = value if isinstance(value, list) else [] if name == "deterministic" else [value]
            words += [f"--{name}", *map(str, typed)]
        return words

    def changes_to(self, other: "Protocol") -> str:
        pairs = ((name, value, getattr(other, name)) for name, value in vars(self).items())
        return ", ".join(f"{name} {then} (now {now})" for name, then, now in pairs if then != now)
