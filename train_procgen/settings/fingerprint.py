"""Fingerprints a user's function or class from its source, which is read and never run.

A fingerprint covers the definition and all that it uses from the user's own files: helpers,
constants and base classes, also through imports. It leaves out comments, docstrings, layout and
the files' other definitions. An installed package counts only by the name that is imported from it.
"""

import ast
import hashlib
import inspect
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

_INSTALLED = {Path(sysconfig.get_path(n)).resolve() for n in ("stdlib", "purelib", "platlib")}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
EVERYTHING = "*"


class Fingerprint(NamedTuple):
    digest: str
    files: dict[str, Path]  # the sources that it covers, by module


def fingerprint(module: str, target: Any) -> Fingerprint | None:
    """Fingerprint a name in `module`, EVERYTHING in it, or an object that it defines.

    Return None if there is no source to read, as for a class that was typed into a notebook.
    """
    reader = _Reader(module.partition(".")[0])
    if not (source := reader.module(module)):
        return None
    if not isinstance(target, str) and "<" not in getattr(target, "__qualname__", "<"):
        target = target.__qualname__
    if isinstance(target, str):
        reader.follow(source, target.partition(".")[0])
    elif node := _inner_definition(source.tree, target):
        reader.include(source, node)
    if not reader.texts:
        return None
    digest = hashlib.sha256("\n".join(sorted(reader.texts)).encode()).hexdigest()[:12]
    return Fingerprint(digest, reader.files)


class _Module(NamedTuple):
    name: str
    path: Path
    tree: ast.Module


class _Reader:
    """Collects the text of every statement that a definition depends on."""

    def __init__(self, own_package: str) -> None:
        self.texts: set[str] = set()
        self.files: dict[str, Path] = {}
        self._own_package, self._modules = own_package, dict[str, _Module | None]()
        self._followed: set[tuple[str, str]] = set()

    def module(self, name: str) -> _Module | None:
        """Parse one of the user's modules. An installed package's module is None."""
        if name not in self._modules:
            self._modules[name], path, package = None, _source_of(name), name.partition(".")[0]
            is_installed = path and not _INSTALLED.isdisjoint(path.resolve().parents)
            is_library = package == "train_procgen" or (
                is_installed and package != self._own_package
            )
            if path and not is_library:
                with suppress(OSError, SyntaxError, ValueError):  # importing it reports these
                    tree = _without_docstrings(ast.parse(path.read_bytes()))
                    self._modules[name] = _Module(name, path, tree)
        return self._modules[name]

    def follow(self, module: _Module, dotted: str) -> None:
        """Include what gives a global name its value. `dotted` may go on with its attributes."""
        if (module.name, dotted) in self._followed:
            return
        self._followed.add((module.name, dotted))
        name, own, is_imported = dotted.partition(".")[0], list[ast.AST](), False
        for statement in _top_level(module.tree.body):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._follow_import(module, statement, dotted)
                is_imported |= name in _names_changed_by(statement)
            # A call such as `np.save(...)` in a script does not change what `np` is.
            elif name == EVERYTHING or (name in _names_changed_by(statement) and not is_imported):
                own.append(statement)
        if own:
            self.include(module, *own)

    def include(self, module: _Module, *nodes: ast.AST) -> None:
        """Include these statements in their order, and all that they use."""
        self.files[module.name] = module.path
        self.texts.add("\n".join(map(ast.unparse, nodes)))
        for node in nodes:
            used, names = _dotted_names(node), _globals_of(node)
            for dotted in (each for each in used if each.partition(".")[0] in names):
                self.follow(module, dotted)
            for inner in (n for n in ast.walk(node) if isinstance(n, ast.Import | ast.ImportFrom)):
                for dotted in used:
                    self._follow_import(module, inner, dotted)

    def _follow_import(
        self, module: _Module, statement: ast.Import | ast.ImportFrom, dotted: str
    ) -> None:
        """If this import provides the name that `dotted` begins with, follow it to its source."""
        name, dot, rest = dotted.partition(".")
        prefix = ""
        if isinstance(statement, ast.ImportFrom):
            is_package = module.path.name == "__init__.py"
            package = module.name if is_package else module.name.rpartition(".")[0]
            with suppress(ImportError):
                prefix = (
                    resolve_name("." * statement.level + (statement.module or ""), package) + "."
                )
        for alias in statement.names:
            if alias.name == "*":
                if other := self.module(prefix[:-1]):
                    self.follow(other, dotted)
            elif name in (EVERYTHING, alias.asname or alias.name.partition(".")[0]):
                is_whole = alias.asname or name == EVERYTHING
                self._follow_path(prefix + (alias.name if is_whole else name) + dot + rest)

    def _follow_path(self, path: str) -> None:
        """Follow a full name, such as `package.module.function`."""
        words = path.split(".")
        for length in range(len(words), 0, -1):
            if module := self.module(".".join(words[:length])):
                self.follow(module, ".".join(words[length:]) or EVERYTHING)
                return
        self.texts.add(path)


def _source_of(module: str) -> Path | None:
    """Find a module's source file without importing the module or its packages."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file:
        folders: Any = sys.path
        for word in module.split("."):
            spec = PathFinder.find_spec(word, folders)
            file, folders = (
                spec and spec.origin,
                list((spec and spec.submodule_search_locations) or ()),
            )
    return Path(file) if file and file.endswith(".py") else None


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements. Those of a script's main block count one by one."""
    for statement in body:
        if isinstance(statement, ast.If) and "__name__" in _dotted_names(statement.test):
            yield from statement.body
        else:
            yield statement


def _names_changed_by(node: ast.AST) -> set[str]:
    """The global names that a statement binds, assigns into, or calls a method of."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    target: Any = node.value.func if is_call else node  # type: ignore[attr-defined]
    if isinstance(getattr(node, "ctx", None), ast.Store) or (is_call and hasattr(target, "attr")):
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            return {target.id}
    inner = (n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.comprehension))
    return set().union(*map(_names_changed_by, inner))


def _dotted_names(node: ast.AST) -> set[str]:
    """Every name that is used, with its attributes, such as `np.random.normal`."""
    words, inner = list[str](), node
    while isinstance(inner, ast.Attribute):
        words, inner = [inner.attr, *words], inner.value
    if isinstance(inner, ast.Name):
        return {".".join([inner.id, *words])}
    return set().union(*map(_dotted_names, ast.iter_child_nodes(inner)))


def _globals_of(node: ast.AST) -> set[str]:
    """The names that a statement may read from its module, and not from a function's locals."""
    try:
        tables, names = [symtable.symtable(ast.unparse(node), "", "exec")], set[str]()
    except SyntaxError:  # it has a `nonlocal`, and so cannot stand alone
        return {dotted.partition(".")[0] for dotted in _dotted_names(node)}
    for table in tables:
        is_function = isinstance(table, symtable.Function)
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() or not is_function}
        tables += table.get_children()
    return names


def _inner_definition(tree: ast.Module, target: Any) -> ast.AST | None:
    """Find a lambda, or a function or class that is defined inside a function."""
    if inspect.isfunction(target) and target.__name__ == "<lambda>":
        lambdas = (node for node in ast.walk(tree) if isinstance(node, ast.Lambda))
        return next((n for n in lambdas if n.lineno == target.__code__.co_firstlineno), None)
    found: ast.AST | None = tree
    for name in getattr(target, "__qualname__", "?").replace("<locals>.", "").split("."):
        inner = ast.walk(found) if found else ()
        found = next((n for n in inner if isinstance(n, _DEFINITIONS) and n.name == name), None)
    return found
