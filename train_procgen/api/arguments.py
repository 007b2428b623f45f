"""Turns keyword arguments into settings, so that an option is declared only in config/."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from train_procgen.config.kinds import nearest
from train_procgen.config.network import IMPALA
from train_procgen.config.training import TrainConfig
from train_procgen.config.user_code import UserCode

PathLike = str | os.PathLike[str]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def read_options(options: Mapping[str, Any], allowed: Collection[str]) -> UserCode:
    """Refuse unknown names, and take the user's functions out of the values."""
    for name in options.keys() - set(allowed):
        raise TypeError(f"unexpected keyword argument {name}{nearest(name, allowed)}")
    is_baselines_name = options.get("network") == "impala_cnn"
    return UserCode({**options, "network": IMPALA} if is_baselines_name else options)


def listing_options(
    names: Collection[str], defaults: Mapping[str, Any] | None = None
) -> Callable[[FunctionT], FunctionT]:
    """Make `help` and `inspect.signature` list the options that a function's `**options` takes."""

    def decorate(function: FunctionT) -> FunctionT:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        options = [
            inspect.Parameter(f.name, keyword, default=(defaults or {}).get(f.name, f.default))
            for f in dataclasses.fields(TrainConfig)
            if f.name in names and f.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
        return function

    return decorate
