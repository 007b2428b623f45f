"""Saves and restores all that an algorithm, an add-on or a wrapper keeps in its attributes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_procgen.arrays import State
from train_procgen.core.packing import (
    TYPE,
    MissingOriginalError,
    Original,
    Packer,
    Unpacker,
    UnsavableError,
    fingerprint,
    is_our_class,
    is_ours,
)
from train_procgen.errors import UsageError

Place = tuple[str, ...]  # an attribute's name, and then a key if the attribute is `declared`
_IN_PLACE, _AT_SETUP = "in place", "at setup"  # no attribute has these names
_OF_THE_RANK = ("rng", "learner_rank")  # the run hands these out, and saves its random streams


@dataclass(frozen=True)
class _Lost:
    """Stands for a value that could not be saved. Reading it is refused, and replacing it is not.

    So an attribute may hold anything within one update, and nothing unsaved can affect a later one.
    """

    why: str


class Attributes:
    """The attributes of one `owner`, of which the dicts that are `declared` must hold only data."""

    def __init__(self, owner: object, declared: Sequence[str]) -> None:
        self.owner, self.declared = owner, declared
        self._originals: dict[int, Original] = {}
        self._at_setup: dict[str, str] = {}  # the fingerprints of what the run's first setup made
        self._names: set[str] = set()  # of the attributes that every launch makes
        self._adoptions, self._is_guarded = 0, False

    def adopt(self) -> None:
        """Take note of the objects that the owner has by now, as every launch makes them again."""
        packer = Packer(self.owner, self._originals, prefix=f"{self._adoptions}:")
        self._adoptions += 1
        for name, value in self._values().items():
            self._names.add(name)
            if not isinstance(value, _Lost):
                self._pack(packer, name, value)

    def note_setup(self) -> None:
        """Take note of the values that setup has just made."""
        values: dict[Place, Any] = {(name,): value for name, value in self._values().items()}
        for name in self.declared:
            values |= {(name, key): value for key, value in values.pop((name,)).items()}
        self._at_setup = {self.name_of(p): self.fingerprint(value) for p, value in values.items()}

    def made_otherwise(self, state: State, *, without: Sequence[str] = ()) -> list[str]:
        """The places where setup has just made another value than it did in the stored run."""
        first, ignored = state.get(_AT_SETUP, {}), tuple(f"{name}[" for name in without)
        return [
            f"{type(self.owner).__name__}.{name}"
            for name, now in self._at_setup.items()
            if first.get(name, now) != now and not name.startswith(ignored)
        ]

    @staticmethod
    def name_of(place: Place) -> str:
        name, *keys = place
        return f"{name}{keys or ''}"

    def has_changed(self, place: Place, value: Any) -> bool:
        """Whether the owner has put a value at `place` that setup did not."""
        is_own = bool(self._at_setup) and place[0] in vars(self.owner)
        return is_own and self.fingerprint(value) != self._at_setup.get(self.name_of(place))

    def fingerprints(self) -> dict[str, str]:
        return {name: self.fingerprint(value) for name, value in self._values().items()}

    def fingerprint(self, value: Any) -> str:
        """A text that changes with a value, but not with the contents of its variables."""
        try:
            packer = Packer(self.owner, self._originals, to_compare=True)
            return fingerprint(packer.pack(value, ""))
        except UnsavableError:
            return str(id(value))

    def unsaved(self) -> Iterator[str]:
        """Describe the objects that must not change, as their contents cannot be saved."""
        for original in self._originals.values():
            value, path = original.value, original.place.partition(":")[2]
            is_constant = callable(value) or is_ours(value) or type(value) is np.ndarray
            if original.is_opaque and not is_constant:
                yield f"{type(self.owner).__name__}.{path} ({type(value).__name__})"

    def export_state(self) -> State:
        packer, values = Packer(self.owner, self._originals), self._values()
        state: State = {name: {TYPE: "deleted"} for name in sorted(self._names - values.keys())}
        for name, value in values.items():
            if isinstance(value, _Lost):
                state[name] = {TYPE: "lost", "why": value.why}
            else:
                state[name] = self._pack(packer, name, value)
        return state | {_IN_PLACE: packer.in_place, _AT_SETUP: self._at_setup}

    def restore_state(self, state: State, *, without: Sequence[str] = ()) -> list[str]:
        """Return the attributes that could not be restored, for lack of their objects."""
        originals = {original.place: original.value for original in self._originals.values()}
        unpacker, missing = Unpacker(originals, state.get(_IN_PLACE, {})), []
        self._at_setup = self._at_setup | state.get(_AT_SETUP, {})
        for name, tree in state.items():
            if name in (_IN_PLACE, _AT_SETUP, *_OF_THE_RANK, *without):
                continue
            kind = tree.get(TYPE) if isinstance(tree, dict) else None
            if kind == "deleted":
                vars(self.owner).pop(name, None)
            elif kind == "lost":
                self._lose(name, tree["why"])
            else:
                target = getattr(self.owner, name) if name in self.declared else None
                try:
                    vars(self.owner)[name] = unpacker.unpack(tree, name, target)
                except MissingOriginalError:
                    missing.append(f"{type(self.owner).__name__}.{name}")
        return missing

    def _values(self) -> dict[str, Any]:
        """The declared attributes come first. A class's own containers count as attributes too."""
        own, kinds = vars(self.owner), type(self.owner).__mro__[::-1]
        values = {name: getattr(self.owner, name) for name in self.declared}
        for kind in (kind for kind in kinds if not is_our_class(kind)):
            values |= {
                name: value
                for name, value in vars(kind).items()
                if isinstance(value, dict | list | set | np.ndarray) and not name.startswith("__")
            }
        return {name: value for name, value in (values | own).items() if name not in _OF_THE_RANK}

    def _pack(self, packer: Packer, name: str, value: Any) -> Any:
        try:
            return packer.pack(value, name, allows_opaque=name not in self.declared)
        except UnsavableError as error:
            why = (
                f"{error}, which a checkpoint cannot hold. Keep numbers, text, arrays and plain "
                "containers of them, or an object of your own that setup makes"
            )
        if name in self.declared:
            raise UsageError(why)
        self._lose(name, why)
        return {TYPE: "lost", "why": why}

    def _lose(self, name: str, why: str) -> None:
        vars(self.owner)[name] = _Lost(why)
        if not self._is_guarded:
            self._is_guarded = True
            intercept_reads(self.owner, _refuse_if_lost)


def intercept_reads(owner: object, read: Callable[[str, Callable[[], Any]], Any]) -> None:
    """Give `owner` a subclass whose attributes come from `read`.

    `read` gets an attribute's name, and a function that looks the attribute up as usual.
    """
    kind: Any = type(owner)

    def get_attribute(self: object, name: str) -> Any:
        return read(name, lambda: kind.__getattribute__(self, name))

    members = {"__getattribute__": get_attribute, "__module__": kind.__module__}
    owner.__class__ = type(kind)(kind.__name__, (kind,), members)


def _refuse_if_lost(name: str, look_up: Callable[[], Any]) -> Any:
    if isinstance(value := look_up(), _Lost):
        raise UsageError(f"a later update reads the attribute {name}, but {value.why}")
    return value
