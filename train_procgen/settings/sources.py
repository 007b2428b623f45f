"""Finds the source files of the user's modules, and remembers them as Python imported them.

A file may be edited while Python goes on with the version that it imported. To notice that, this
module joins `sys.meta_path` when the package is imported. It only reads files, and loads nothing.
"""

import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

_LIBRARIES = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib"))
_IMPORTS: list[tuple[Path, bytes, bool]] = []  # in order: the file, its content, and if a reload


def is_installed(path: str | Path) -> bool:
    return str(path).startswith(_LIBRARIES)


def source_of(module: str) -> Path | None:
    """Find a module's source file without importing the module or its packages."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file:
        folders: Any = sys.path
        for word in module.split("."):
            spec = PathFinder.find_spec(word, folders)
            file = spec and spec.origin
            folders = list((spec and spec.submodule_search_locations) or ())
    return Path(file).absolute() if file and file.endswith(".py") else None


def as_imported(module: str, path: Path, user: Path) -> list[bytes]:
    """What a module's file held at each import. Until the first, that is what it holds now.

    A reload counts only if the file `user`, which may have kept the old values, came after it.
    """
    if module not in sys.modules:
        return [path.read_bytes()]
    if all(file != path for file, *_ in _IMPORTS):
        _IMPORTS.append((path, path.read_bytes(), False))
    last = max((n for n, (file, *_) in enumerate(_IMPORTS) if file == user), default=len(_IMPORTS))
    counted = (each for n, each in enumerate(_IMPORTS) if n <= last or not each[2])
    return [content for file, content, _ in counted if file == path]


def _remember(file: Any, is_reload: bool = False) -> None:
    if isinstance(file, str) and file.endswith(".py") and not is_installed(file):
        with suppress(OSError):
            _IMPORTS.append((Path(file).absolute(), Path(file).read_bytes(), is_reload))


class _Witness:
    """Python asks this finder first, at every import and reload."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        is_library = name.startswith("train_procgen.") or (path and all(map(is_installed, path)))
        if not is_library and (spec := PathFinder.find_spec(name, path)):
            _remember(spec.origin, is_reload=target is not None)


def watch_imports() -> None:
    for module in list(sys.modules.values()):
        _remember(getattr(module, "__dict__", {}).get("__file__"))
    sys.meta_path.insert(0, _Witness())
