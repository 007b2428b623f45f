"""Fingerprints a user's function or class from its source, which is read and never run.

A fingerprint covers the syntax trees of the module and of all the user's modules that it imports.
It leaves out comments, docstrings and layout, undecorated definitions that the rest does not
mention, and the statements of a `__main__` block that change nothing that the rest uses.
"""

import ast
import hashlib
import inspect
import re
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from train_procgen.errors import UsageError
from train_procgen.settings.sources import as_imported, is_installed, source_of

EVERYTHING, DIGITS = "*", 16
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LAMBDA = "<lambda>"
_MENTIONS = {ast.Attribute: "attr", ast.alias: "name", ast.Constant: "value"}  # besides plain names
_ENTRY_POINT = re.compile(r"([\w.]+):([\w.]+)")
# With one of these, code can reach a definition without mentioning it, so then all of them count.
_FINDERS = {EVERYTHING, "eval", "getattr", "globals", "vars", "__init_subclass__"}
_FINDING_ATTRIBUTES = {"__dict__", "__subclasses__"}


class Fingerprint(NamedTuple):
    digest: str
    sources: dict[str, bytes]  # the files that it covers, by module


class _Statement:
    """One statement at the top level of a file in `package`, or of its `__main__` block."""

    def __init__(self, node: ast.stmt, package: str, binds: set[str], *, in_main: bool) -> None:
        self.tree, self.imports = repr(_structure(node)), list(_imports(node, package))
        self.uses, self._binds, self._in_main = _uses(node), binds, in_main
        is_plain = isinstance(node, _DEFINITIONS) and not node.decorator_list
        self._is_optional = is_plain and "__getattr__" not in binds
        words = (getattr(each, _MENTIONS.get(type(each), ""), None) for each in ast.walk(node))
        self.mentions = {word.rpartition(":")[2] for word in words if isinstance(word, str)}
        if any(getattr(each, "arg", None) == "metaclass" for each in ast.walk(node)):
            self.uses.add(EVERYTHING)

    def counts(self, used: set[str], mentioned: set[str]) -> bool:
        if self._in_main or used & self._binds:
            return bool(used & self._binds)
        is_reachable = used & _FINDERS or mentioned & (self._binds | _FINDING_ATTRIBUTES)
        return bool(is_reachable) or not self._is_optional


def fingerprint(module: str, target: Any, copies: Path | None = None) -> Fingerprint | None:
    """Fingerprint a name in `module`, EVERYTHING in it, or an object that it defines.

    The files in the folder `copies` take the place of their modules' own. The result is None if
    there is no source to read, as for a class that was typed into a notebook.
    """
    if not (path := _users_file(module, module)):
        return None
    name = target if isinstance(target, str) else _name_in(path, target)
    if copies:
        saved = {file.stem: file for file in copies.glob("*.py")}
        return _fingerprint(module, name, lambda n, own: saved.get(n, own).read_bytes())
    # An object that its module no longer holds may be from before a reload.
    is_outdated = name != target and getattr(sys.modules.get(module), name, target) is not target
    found = _fingerprint(module, name, lambda _, file: file.read_bytes())
    running = _fingerprint(
        module, name, lambda n, file: as_imported(n, file, path)[0 if is_outdated else -1]
    )
    if running and running.digest != (found and found.digest):
        raise UsageError(
            f"the code of {module}:{name} has changed since Python imported it, so the code that "
            "would run is not that of its files. Start Python again, or reload the edited "
            f"modules and then {module}"
        )
    return found


def _fingerprint(module: str, name: str, read: Callable[[str, Path], bytes]) -> Fingerprint | None:
    """Add the statements that count, and the files that they import, until none is left."""
    used, mentioned, kept = {name.partition(".")[0]}, set[str](), set[_Statement]()
    sources, files, new = dict[str, bytes](), dict[str, list[_Statement]](), _with_packages(module)
    while True:
        for each in set(new) - files.keys():
            files[each] = []
            if path := _users_file(each, module):
                with suppress(OSError, SyntaxError, ValueError):  # importing it reports these
                    package = each if path.stem == "__init__" else each.rpartition(".")[0]
                    source = read(each, path)
                    files[each], sources[each] = _statements(source, package), source
        due = {s for its in files.values() for s in its if s.counts(used, mentioned)} - kept
        if not due:
            break
        kept |= due
        used = used.union(*(statement.uses for statement in due))
        mentioned = mentioned.union(*(statement.mentions for statement in due))
        new = [each for statement in due for each in statement.imports]
    trees = {each: [s.tree for s in files[each] if s in kept] for each in sorted(sources)}
    digest = hashlib.sha256(repr([name, trees.pop(module, None), trees]).encode()).hexdigest()
    return Fingerprint(digest[:DIGITS], sources) if module in sources else None


def _users_file(module: str, named: str) -> Path | None:
    """Of the installed packages, only the one whose module was `named` is the user's."""
    path, package = source_of(module), module.partition(".")[0]
    is_users = path and (package == named.partition(".")[0] or not is_installed(path))
    return path if is_users and package != "train_procgen" else None


def _name_in(path: Path, target: Any) -> str:
    """An object's qualified name. A lambda has none of its own, so it gets its number too."""
    name: str = getattr(target, "__qualname__", type(target).__qualname__)
    if not (name.endswith(_LAMBDA) and inspect.isfunction(target)):
        return name
    lambdas = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.Lambda))
    return f"{name}.{sum(each.lineno < target.__code__.co_firstlineno for each in lambdas)}"


@lru_cache(maxsize=1024)
def _statements(source: bytes, package: str) -> list[_Statement]:
    tree, statements = ast.parse(source), list[_Statement]()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or ([] if node is tree else [ast.Pass()])
    modules = {n for top in tree.body if isinstance(top, ast.Import) for n in _binds(top, set())}
    for top in tree.body:
        inner, others = list[ast.stmt](), [top]
        if isinstance(top, ast.If) and ast.unparse(top.test) == "__name__ == '__main__'":
            inner, others = top.body, top.orelse
        for node in (*inner, *others):
            binds = set(_binds(node, modules))
            statements.append(_Statement(node, package, binds, in_main=node in inner))
    return statements


def _binds(node: ast.AST, modules: set[str]) -> Iterator[str]:
    """The names that a statement defines, assigns to or into, or calls a method of.

    A call such as `np.save(...)` does not count for one of the `modules`.
    """
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) if name not in modules:
            yield name
    if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        yield getattr(node, "name", _LAMBDA)
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _binds(child, modules)


def _uses(node: ast.stmt) -> set[str]:
    """The names that a statement may read from its module, and not from a function's locals."""
    tables, names = [symtable.symtable(ast.unparse(node), "", "exec")], set[str]()
    for table in tables:
        is_function = isinstance(table, symtable.Function)
        symbols = (s for s in table.get_symbols() if s.is_global() or not is_function)
        names |= {s.get_name() for s in symbols if s.is_referenced() or s.get_name() in _FINDERS}
        tables += table.get_children()
    return names


def _imports(node: ast.stmt, package: str) -> Iterator[str]:
    """The modules that a statement may import, with the packages that they are in."""
    for each in ast.walk(node):
        match each:
            case ast.Constant(str(text)) if found := _ENTRY_POINT.fullmatch(text):
                yield from _with_packages(found[1])
            case ast.Call(function, [ast.Constant(str(text)), *_]) if "import" in ast.unparse(
                function
            ):
                yield from _with_packages(text)
        if isinstance(each, ast.Import | ast.ImportFrom):
            with suppress(ImportError):
                base = "." * getattr(each, "level", 0) + (getattr(each, "module", None) or "")
                prefix = f"{resolve_name(base, package)}." if base else ""
                for alias in each.names:
                    yield from _with_packages(prefix + alias.name)


def _with_packages(module: str) -> list[str]:
    return list(accumulate(module.split("."), "{}.{}".format))


def _structure(node: Any) -> Any:
    """A syntax tree as plain values. Unlike `ast.dump`'s text, they are alike in every Python."""
    if isinstance(node, ast.AST):
        fields = [(n, _structure(v)) for n, v in ast.iter_fields(node) if v not in (None, [])]
        return type(node).__name__, fields
    return list(map(_structure, node)) if isinstance(node, list) else node
