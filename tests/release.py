"""Hold the working tree against the last release."""

import dataclasses
import importlib
import inspect
import typing

import numpy as np
import pytest

from scripts.released import NAME, import_released


def released(part=""):
    """The released package, or a part of it such as ``".torch"``. Skips where git lacks it."""
    try:
        import_released()
    except LookupError as error:
        pytest.skip(str(error))
    return importlib.import_module(NAME + part)


def bits(value):
    """A result in a form that compares equal only for the same dtypes, shapes and bytes."""
    if isinstance(value, tuple | list):
        return [bits(it) for it in value]
    if value is None:
        return None
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def breaks_in_package(old, new):
    """What code written for the public names of ``old`` would miss in ``new``."""
    found = []
    for name in old.__all__:
        if name in new.__all__:
            found += breaks(name, getattr(old, name), getattr(new, name))
        else:
            found.append(f"{name} is gone")
    return found


def breaks(name, old, new):
    """The same for one function or class, and for the classes that it returns."""
    if inspect.isclass(old):
        return [*_in_parameters(name, old, new), *_in_members(name, old, new)]
    if not callable(new):
        return [f"{name} can no longer be called"]
    found, results = _in_parameters(name, old, new), _result_classes(new)
    for index, result in enumerate(_result_classes(old)):
        if index < len(results):
            found += _in_members(f"{name}()", result, results[index])
        else:
            found.append(f"{name} no longer returns a {result.__name__}")
    return found


def _result_classes(function):
    returned = inspect.signature(function).return_annotation
    if isinstance(returned, str):
        try:
            returned = eval(returned, inspect.unwrap(function).__globals__)
        except NameError:  # Imported for type checking only, as mpi4py's classes are.
            return []
    options = typing.get_args(returned) or [returned]
    return [it for it in options if hasattr(it, "_fields") or dataclasses.is_dataclass(it)]


def _in_members(name, old, new):
    found = []
    # Callers unpack a tuple, so it cannot even grow.
    if hasattr(old, "_fields") and old._fields != getattr(new, "_fields", None):
        found.append(f"{name} no longer unpacks as {old._fields}")
    now = {*dir(new), *getattr(new, "__dataclass_fields__", ())}
    own = [vars(it) for it in old.__mro__ if it.__module__ == old.__module__]
    members = dict.fromkeys(getattr(old, "__dataclass_fields__", ()))
    members |= {key: value for each in reversed(own) for key, value in each.items()}
    for key, member in members.items():
        if key.startswith("_") and key not in ("__enter__", "__exit__", "__deepcopy__"):
            continue
        if key not in now:
            found.append(f"{name}.{key} is gone")
        elif inspect.isfunction(member):
            found += breaks(f"{name}.{key}", member, getattr(new, key))
        elif inspect.isfunction(getattr(new, key, None)):
            found.append(f"{name}.{key} has become a method")
    return found


def _in_parameters(name, old, new):
    before, after = (inspect.signature(it).parameters for it in (old, new))
    found = []
    for position, (key, was) in enumerate(before.items()):
        now = after.get(key)
        if now is None:
            found.append(f"{name}: {key} is gone")
        elif now.kind != was.kind:
            found.append(f"{name}: {key} is now {now.kind.description}")
        elif was.kind < was.KEYWORD_ONLY and list(after).index(key) != position:
            found.append(f"{name}: {key} has moved")
        elif was.default is not was.empty and repr(now.default) != repr(was.default):
            found.append(f"{name}: {key} has another default")
    for key, now in after.items():
        variadic = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if key not in before and now.default is now.empty and not variadic:
            found.append(f"{name}: {key} is new and required")
    return found
