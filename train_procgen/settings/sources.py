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
_IMPORTED: dict[Path, list[bytes]] = {}  # what each file held at each of its imports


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


def as_imported(module: str, path: Path) -> list[bytes]:
    """What the file held at each import of the module. Until the first, that is what it holds."""
    if module not in sys.modules:
        return [path.read_bytes()]
    return _IMPORTED.setdefault(path, [path.read_bytes()])


def _remember(file: Any) -> None:
    if isinstance(file, str) and file.endswith(".py") and not is_installed(file):
        with suppress(OSError):
            _IMPORTED.setdefault(Path(file).absolute(), []).append(Path(file).read_bytes())


class _Witness:
    """Python asks this finder first, at every import and reload."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> None:
        is_library = name.startswith("train_procgen.") or (path and all(map(is_installed, path)))
        if not is_library and (spec := PathFinder.find_spec(name, path)):
            _remember(spec.origin)


def watch_imports() -> None:
    for module in list(sys.modules.values()):
        _remember(getattr(module, "__dict__", {}).get("__file__"))
    sys.meta_path.insert(0, _Witness())
