"""Keeps a traced function true to the attributes and the state that its code reads.

Tracing freezes Python's values into the graph, so each trace records what it reads. Floats that
have changed since setup are fed to the graph through variables. Any other change causes a new
trace. Both decisions depend only on the present values, so a resumed run makes the same ones.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.attributes import Attributes, Place, intercept_reads
from train_procgen.core.engines import BatchFunction, CompiledFunction
from train_procgen.errors import UsageError
from train_procgen.runtime.backend import tf
from train_procgen.runtime.stopping import Poll, never

_ABSENT = object()
_CHANGES_BEFORE_WARNING = 3


class _CannotFeedError(Exception):
    """The traced code may need a Python number where it got a tensor, as `if` and `min` do."""


@dataclass(frozen=True)
class _Input:
    """A place that traced code reads."""

    source: Attributes
    place: Place

    def __str__(self) -> str:
        return f"{type(self.source.owner).__name__}.{self.source.name_of(self.place)}"

    @property
    def value(self) -> Any:
        name, *keys = self.place
        value = inspect.getattr_static(self.source.owner, name, _ABSENT)
        return value.get(keys[0], _ABSENT) if keys else value

    def floats(self) -> list[Array] | None:
        """What to feed, if the value has changed and consists of floats and arrays of floats."""
        value = self.value
        leaves = _leaves(value)
        are_floats = all(
            isinstance(leaf, float | np.floating | np.ndarray)
            and np.asarray(leaf).dtype.kind == "f"
            for leaf in leaves
        )
        is_whole_state = self.place[0] in self.source.declared and len(self.place) == 1
        if not (leaves and are_floats) or is_whole_state:
            return None
        has_changed = self.source.has_changed(self.place, value)
        return [np.asarray(leaf, np.float32) for leaf in leaves] if has_changed else None

    def signature(self, may_feed: bool) -> str:
        """A text that stays the same for as long as a trace stays valid."""
        if may_feed and self.floats():
            return f"fed {_mapped(self.value, np.shape)}"
        return self.source.fingerprint(self.value)


class TrackedFunction:
    """A `CompiledFunction` that follows the changes of the attributes of `sources`."""

    def __init__(
        self,
        function: BatchFunction,
        compile: Callable[[BatchFunction], CompiledFunction],
        sources: Sequence[Attributes],
        device: str,
    ) -> None:
        self._function, self._compile = function, compile
        self._sources, self._device = sources, device
        self._changes: list[_Input] = []  # the cause of each new trace
        self._start_anew(may_feed=True)

    def concatenate(self, batch: Batch, poll: Poll = never, *, pad: bool = False) -> Array:
        rows: Array = self._run(lambda: self._compiled.concatenate(batch, poll, pad=pad))
        return rows

    def sum(self, batch: Batch, poll: Poll = never) -> Any:
        return self._run(lambda: self._compiled.sum(batch, poll))

    def _start_anew(self, *, may_feed: bool) -> None:
        self._may_feed, self._compiled = may_feed, self._compile(self._trace)
        self._signatures: dict[_Input, str] = {}
        self._variables: dict[_Input, list[tf.Variable]] = {}

    def _run(self, call: Callable[[], Any]) -> Any:
        if changed := self._changed():
            self._changes += changed
            self._start_anew(may_feed=True)
        for each in changed:
            if self._changes.count(each) == _CHANGES_BEFORE_WARNING:
                warnings.warn(
                    f"each change of {each} traces the code that reads it again, which is slow. "
                    "Compute floats from it outside that code, and use them only in arithmetic",
                    stacklevel=1,
                )
        for each, variables in self._variables.items():
            for variable, array in zip(variables, each.floats() or (), strict=True):
                variable.assign(array)
        try:
            return call()
        except _CannotFeedError:
            self._start_anew(may_feed=False)
        return call()

    def _changed(self) -> list[_Input]:
        signatures = self._signatures.items()
        return [each for each, seen in signatures if each.signature(self._may_feed) != seen]

    def _trace(self, batch: Batch) -> tf.Tensor:
        self._values_read: dict[_Input, Any] = {}
        try:
            with ExitStack() as stack:
                for source in self._sources:
                    stack.enter_context(self._watching(source))
                result = self._function(batch)
        except Exception as error:
            if self._variables:
                raise _CannotFeedError from error
            raise
        for each in self._changed():
            # An attribute that had no value may be a cache, which a later trace reads unchanged.
            if isinstance(self._values_read.get(each), int | float | np.ndarray | list | dict):
                raise _changed_in_trace(each)
            self._signatures[each] = each.signature(self._may_feed)
        return result

    @contextmanager
    def _watching(self, source: Attributes) -> Iterator[None]:
        owner, attributes = source.owner, vars(source.owner)
        kind, at_first = type(owner), dict(attributes)

        def read(name: str, look_up: Callable[[], Any]) -> Any:
            if name.startswith("__") or attributes.get(name) is not at_first.get(name):
                return look_up()  # what this trace has written is no input of it
            if name in source.declared:
                return _StateView(source, name, self._read)
            return self._read(_Input(source, (name,)), look_up)

        intercept_reads(owner, read)
        try:
            yield
        finally:
            owner.__class__ = kind

    def _read(self, each: _Input, look_up: Callable[[], Any]) -> Any:
        """Record that the trace reads a place, and return what the traced code gets for it."""
        self._values_read.setdefault(each, each.value)
        self._signatures.setdefault(each, each.signature(self._may_feed))
        if not (floats := self._may_feed and each.floats()):
            return look_up()
        if each not in self._variables:
            with tf.init_scope(), tf.device(self._device):
                self._variables[each] = [tf.Variable(array, trainable=False) for array in floats]
        variables = iter(self._variables[each])
        return _mapped(each.value, lambda _: next(variables).read_value())


class _StateView(Mapping[str, Any]):
    """Stands for a part's `state` or `env_state` during a trace, and reports each key read."""

    def __init__(self, source: Attributes, name: str, read: Callable[..., Any]) -> None:
        self._source, self._name, self._read = source, name, read
        self._state = vars(source.owner)[name]

    def __getitem__(self, key: str) -> Any:
        return self._read(_Input(self._source, (self._name, key)), lambda: self._state[key])

    def __setitem__(self, key: str, _value: Any) -> None:
        raise _changed_in_trace(_Input(self._source, (self._name, key)))

    def __iter__(self) -> Iterator[str]:
        yield from self._read(_Input(self._source, (self._name,)), lambda: self._state)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _changed_in_trace(each: _Input) -> UsageError:
    return UsageError(
        f"a loss or another traced function changes {each}, but its Python code runs only when it "
        "is traced. Return the value as a logged term, or change it in a hook such as after_update"
    )


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the leaves of nested dicts, lists and tuples."""
    if type(value) is dict:
        return {key: _mapped(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value)


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(value, leaves.append)
    return leaves
