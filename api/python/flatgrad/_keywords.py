"""Spells out a call's options in its signature, for help(), inspect and notebooks."""

import inspect
import re
from typing import Any

from flatgrad import _options


def spell_out(thing: Any) -> None:
    """Takes a function, or a class for all its methods, whose **options are a class of _options.

    Calls cost no more for it, since the function still takes them as it did.
    """
    for function in vars(thing).values() if inspect.isclass(thing) else [thing]:
        if not inspect.isfunction(function):
            continue
        found = re.search(r"_options\.(\w+)", str(function.__annotations__.get("options")))
        if not found:
            continue
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in sorted(getattr(_options, found[1]).__annotations__.items())
            if name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=own + keywords)
