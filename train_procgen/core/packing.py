"""Turns a user's values into the plain trees that a checkpoint holds, and back, with their types.

What JSON and arrays cannot express becomes a dict with the key "__type__". Loading imports no code,
so an object of a user's class cannot be made anew. But the user's own code makes the *originals*
again in every launch, and these are filled in place. That also keeps shared objects shared.
"""

import hashlib
import inspect
import json
import random
import sys
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.core.device_frames import LazyBatch
from train_procgen.errors import UsageError
from train_procgen.runtime.backend import tf

TYPE = "__type__"
_MUTABLE = (dict, list, set, deque)
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*_MUTABLE, Counter, OrderedDict, tuple, frozenset)
}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NUMBERS = (int, float, np.number)


class UnsavableError(UsageError):
    """A value is neither data nor an original."""


class MissingOriginalError(Exception):
    """A tree refers to an object that this launch has not made."""


@dataclass(frozen=True)
class Original:
    """An object that every launch makes again, and the path at which it was first seen."""

    value: Any
    place: str
    is_opaque: bool  # then it is taken to be constant, and only a reference to it is saved
    variables: int  # how many it had at first, if it is an object of Keras or TensorFlow


class Packer:
    """Packs the values of one `owner`. `originals` are by the ids of their values.

    With a `prefix` for their places, the objects that it meets become originals. `in_place`
    collects the place of each original that is packed, by its present path. A tree that is only
    `to_compare` leaves out the contents of variables, and is the same in every process.
    """

    def __init__(
        self,
        owner: object,
        originals: dict[int, Original],
        *,
        prefix: str | None = None,
        to_compare: bool = False,
    ) -> None:
        self._owner, self._originals, self._prefix = owner, originals, prefix
        self._to_compare = to_compare
        self._paths: dict[int, str] = {}  # of the objects that have been packed, by their ids
        self._held: list[Any] = []  # those objects, so that no other object gets one's id
        self.in_place: dict[str, str] = {}

    def pack(self, value: Any, path: str, *, allows_opaque: bool = True) -> Any:
        """Copy one value into a tree, which refers to no original by its path in another tree."""
        earlier, self._allows_opaque = dict(self._paths), allows_opaque
        try:
            tree = self._pack(value, path)
        except UnsavableError:
            self._paths = earlier
            raise
        self._paths = {key: p for key, p in self._paths.items() if key not in self._originals}
        return tree

    def _pack(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.generic) and _has_numbers(value):
            return {TYPE: "number", "dtype": value.dtype.name, "value": value.item()}
        if kind in (tuple, frozenset):
            return {TYPE: kind.__name__, "items": self._pack_items(value, path)}
        if kind.__name__ == "EagerTensor":
            return {TYPE: "tensor", "value": self._pack(np.array(value), path)}
        if id(value) in self._paths:
            return {TYPE: "same", "path": self._paths[id(value)]}
        if self._prefix is not None and id(value) not in self._originals:
            facts = self._is_opaque(value), len(_variables_of(value) or ())
            self._originals[id(value)] = Original(value, self._prefix + path, *facts)
        original = self._originals.get(id(value))
        if original and original.is_opaque and self._allows_opaque:
            return {TYPE: "original", "place": original.place}
        if original and not original.is_opaque:
            self.in_place[path] = original.place
        elif not (_is_array(value) or kind in (*_KINDS.values(), LazyBatch)):
            raise UnsavableError(f"{self._name(path)} holds a {kind.__name__}")
        self._paths[id(value)] = path
        self._held.append(value)
        if _is_array(value) or isinstance(value, _MUTABLE):
            return self._pack_data(value, path)
        assert original is not None
        return {TYPE: "object", "contents": self._pack(self._contents(original, path), f"{path}.")}

    def _pack_data(self, value: Any, path: str) -> Any:
        if _is_array(value):
            return value.copy()
        name = next(base.__name__ for base in type(value).__mro__ if base in _KINDS.values())
        if not isinstance(value, dict):
            items = self._pack_items(value, path)
            limit = {"maxlen": value.maxlen} if isinstance(value, deque) else {}
            return items if name == "list" else {TYPE: name, "items": items, **limit}
        pairs = [
            [self._pack(key, f"{path}<{index}>"), self._pack(item, _inside(path, key))]
            for index, (key, item) in enumerate(value.items())
        ]
        # A checkpoint gives the key "array" a meaning of its own.
        is_plain = all(type(key) is str and key not in (TYPE, "array") for key in value)
        return dict(pairs) if name == "dict" and is_plain else {TYPE: name, "pairs": pairs}

    def _pack_items(self, items: Iterable[Any], path: str) -> list[Any]:
        if self._to_compare and isinstance(items, set | frozenset):
            items = sorted(items, key=repr)
        return [self._pack(item, _inside(path, index)) for index, item in enumerate(items)]

    def _contents(self, original: Original, path: str) -> Any:
        """What `_fill` needs to return an object to its present condition."""
        value = original.value
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        if isinstance(value, random.Random | np.random.RandomState):
            return value.getstate() if isinstance(value, random.Random) else value.get_state()
        if (variables := _variables_of(value)) is None:
            return dict(vars(value))
        if len(variables) != original.variables:
            raise UsageError(
                f"{self._name(path)} made variables after setup, which a resume could not restore: "
                "call its build method in setup. To train weights, add_learner is simpler"
            )
        return [] if self._to_compare else [np.array(each.numpy()) for each in variables]

    def _is_opaque(self, value: Any) -> bool:
        """Whether an object is left alone: this package's, a read-only array, or a library's."""
        if _is_array(value):
            return not value.flags.writeable
        if isinstance(value, (*_MUTABLE, *_GENERATORS)) or _variables_of(value) is not None:
            return False
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        if is_code or is_ours(value) or isinstance(value, Enum) or not hasattr(value, "__dict__"):
            return True
        packages = [type(each).__module__.partition(".")[0] for each in (value, self._owner)]
        if packages[0] == packages[1] or not _is_library(packages[0]):
            return False
        fields = vars(value).values()  # such as those of Gymnasium's RunningMeanStd
        return not (fields and all(_is_array(f) or isinstance(f, _NUMBERS) for f in fields))

    def _name(self, path: str) -> str:
        return f"{type(self._owner).__name__}.{path}"


class Unpacker:
    """Makes values from one `Packer`'s trees, in the order in which they were packed.

    `originals` are this launch's, by place. `in_place` is the packer's.
    """

    def __init__(self, originals: dict[str, Any], in_place: dict[str, str]) -> None:
        self._originals, self._in_place = originals, in_place
        self._made: dict[str, Any] = {}  # by path

    def unpack(self, tree: Any, path: str, target: Any = None) -> Any:
        """Return a tree's value. That is `target` or an original, refilled, if it can be."""
        if not isinstance(tree, dict | list | np.ndarray):
            return tree
        target = self._originals.get(self._in_place.get(path, "")) if target is None else target
        if isinstance(tree, np.ndarray):
            fits = _is_array(target) and (target.shape, target.dtype) == (tree.shape, tree.dtype)
            array = self._keep(path, target if fits else np.empty_like(tree))
            array[...] = tree
            return array
        if isinstance(tree, list):
            tree = {TYPE: "list", "items": tree}
        elif TYPE not in tree:
            tree = {TYPE: "dict", "pairs": tree.items()}
        match tree[TYPE]:
            case "number":
                return np.dtype(tree["dtype"]).type(tree["value"])
            case "tensor":
                return tf.constant(tree["value"])
            case "tuple" | "frozenset":
                return _KINDS[tree[TYPE]](self._unpack_items(tree["items"], path))
            case "same" if tree["path"] in self._made:
                return self._made[tree["path"]]
            case "original" if tree["place"] in self._originals:
                return self._originals[tree["place"]]
            case "object" if target is not None:
                _fill(self._keep(path, target), self.unpack(tree["contents"], f"{path}."))
                return target
            case name if name in _KINDS:
                return self._unpack_container(tree, path, target)
        raise MissingOriginalError

    def _unpack_container(self, tree: Any, path: str, target: Any) -> Any:
        kind, limit = _KINDS[tree[TYPE]], {"maxlen": tree["maxlen"]} if "maxlen" in tree else {}
        container = self._keep(path, target if isinstance(target, kind) else kind(**limit))
        if "items" in tree:
            items = self._unpack_items(tree["items"], path)
            container.clear()
            (container.update if kind is set else container.extend)(items)
            return container
        entries = {}
        for index, (packed_key, item) in enumerate(tree["pairs"]):
            key = self.unpack(packed_key, f"{path}<{index}>")
            entries[key] = self.unpack(item, _inside(path, key))
        container.clear()
        container.update(entries)
        return container

    def _unpack_items(self, items: list[Any], path: str) -> list[Any]:
        return [self.unpack(item, _inside(path, index)) for index, item in enumerate(items)]

    def _keep(self, path: str, value: Any) -> Any:
        if path in self._in_place:  # so that a later tree with this original gets the same object
            self._originals[self._in_place[path]] = value
        self._made[path] = value
        return value


def fingerprint(tree: Any) -> str:
    """A text that differs between trees that differ."""

    def of_array(array: Array) -> list[Any]:
        return [array.dtype.name, array.shape, zlib.crc32(np.ascontiguousarray(array).data)]

    return hashlib.sha256(json.dumps(tree, default=of_array).encode()).hexdigest()[:16]


def is_ours(value: Any) -> bool:
    """Whether an object is of one of this package's classes, or of a subclass."""
    return any(map(is_our_class, type(value).__mro__))


def is_our_class(kind: type) -> bool:
    return kind.__module__.startswith("train_procgen.")


def _is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file


def _inside(path: str, key: object) -> str:
    """The path of a container's item, or of an attribute if `path` ends in a dot."""
    return f"{path}{key}" if path.endswith(".") else f"{path}[{key!r}]"


def _has_numbers(value: Array | np.generic) -> bool:
    return value.dtype.kind in "buif" and value.dtype.itemsize <= 8


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and _has_numbers(value)


def _variables_of(value: Any) -> list[Any] | None:
    """The variables of a layer, an optimizer or the like, or a variable itself. Otherwise None."""
    kind = type(value)
    if not any(base.__module__.startswith(("keras.", "tensorflow.")) for base in kind.__mro__):
        return None
    if hasattr(kind, "variables"):
        return list(value.variables)
    return [value] if hasattr(kind, "assign") else None


def _fill(target: Any, contents: Any) -> None:
    if isinstance(target, np.random.Generator):
        target.bit_generator.state = contents
    elif isinstance(target, random.Random | np.random.RandomState):
        (target.setstate if isinstance(target, random.Random) else target.set_state)(contents)
    elif (variables := _variables_of(target)) is None:
        vars(target).clear()
        vars(target).update(contents)
    elif [tuple(each.shape) for each in variables] == [each.shape for each in contents]:
        for variable, array in zip(variables, contents, strict=True):
            variable.assign(array)
    else:
        raise MissingOriginalError
