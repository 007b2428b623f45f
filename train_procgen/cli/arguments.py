"""Checks the keyword arguments of a public function, as `flags.py` checks a command's flags."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from train_procgen.cli.screen import show_messages
from train_procgen.errors import ArgumentError, UsageError
from train_procgen.settings.options import options_of
from train_procgen.settings.resolve import built_in_options, combine
from train_procgen.settings.spelling import nearest
from train_procgen.settings.training import FLAGS
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.settings_file import layers_of

PathLike = str | os.PathLike[str]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_DEFAULTS = {name: field.default for name, field in FLAGS.items()}
# Arguments of baselines that scripts still pass.
_ADVICE = {
    "policy": "pass network='impala', or a function that returns a Keras layer, in its place",
    "model_fn": "to change the model, pass network, or write your own loop around Model",
}


def public(
    options: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    renamed: Mapping[str, str] | None = None,
) -> Callable[[FunctionT], FunctionT]:
    """Decorate a public function, whose `**options`, if it has any, may be those named.

    `help` then lists them with their `defaults`. Any other argument is refused, and errors speak
    of arguments where the commands' speak of flags. `renamed` maps a flag to its argument.
    """

    def decorate(function: FunctionT) -> FunctionT:
        signature = _signature_with(function, options, defaults or {})

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            show_messages()
            try:
                name = function.__qualname__.removesuffix(".__init__")
                _check_call(name, signature, arguments, keywords)
                return function(*arguments, **keywords)
            except UsageError as error:
                error.args = (error.without_dashes(renamed),)
                raise

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(FunctionT, checked)

    return decorate


def require_path(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, not {value!r}")


def _signature_with(
    function: Callable[..., Any], options: Collection[str], defaults: Mapping[str, Any]
) -> inspect.Signature:
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    added = [
        inspect.Parameter(name, keyword, default=defaults.get(name, _DEFAULTS.get(name)))
        for name in dict.fromkeys(options)
        if name not in signature.parameters
    ]
    return signature.replace(parameters=own + added)


def _check_call(
    name: str, signature: inspect.Signature, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    known = set(signature.parameters)
    if "addon" in known:  # the parts that are in use bring options of their own
        layers = layers_of(keywords) if "config" in known else [keywords]
        groups = [options_of(kind) for kind in UserCode(combine(layers)).parts]
        groups += built_in_options().values() if "algorithm" in known else ()
        known |= {option for fields in groups for option in fields}
    if unknowns := keywords.keys() - known:
        unknown = min(unknowns)
        advice = f": {_ADVICE[unknown]}" if unknown in _ADVICE else ""
        hint = advice or nearest(unknown, known) or f": see help({name})"
        raise ArgumentError(f"{name} has no argument {unknown}{hint}")
    try:
        signature.bind(
            *arguments, **{k: v for k, v in keywords.items() if k in signature.parameters}
        )
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}. See help({name})") from None
