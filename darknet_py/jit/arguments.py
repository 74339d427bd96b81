"""A kernel's arguments, as the 8-byte fields that its machine code reads."""

import functools
import struct
import typing
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from darknet_py.jit.simd import Pointer


def declared_arguments(function: Callable[..., None]) -> Any:
    """The NamedTuple that a kernel takes."""
    return next(iter(typing.get_type_hints(function).values()))


@functools.cache
def field_types(hint: Any) -> tuple[tuple[str, type], ...]:
    """The name and declared type of each number and pointer in nested tuples, in order."""
    if typing.get_origin(hint) is tuple:
        inner = {str(index): item for index, item in enumerate(typing.get_args(hint))}
    elif issubclass(hint, tuple):
        inner = typing.get_type_hints(hint)
    else:
        return (("", hint),)
    return tuple((f".{name}{rest}", kind) for name, item in inner.items() for rest, kind in field_types(item))


def fields(arguments: tuple[Any, ...]) -> Iterator[Any]:
    """Their values."""
    for field in arguments:
        if isinstance(field, tuple):
            yield from fields(field)
        else:
            yield field


def array_address(array: np.ndarray) -> int:
    assert array.flags.c_contiguous
    return int(array.ctypes.data)


@functools.cache
def _packer(hint: Any) -> struct.Struct:
    return struct.Struct("".join("d" if kind is float else "q" for _, kind in field_types(hint)))


def pack(arguments: tuple[Any, ...], address_of: Callable[[Any], int] = array_address) -> np.ndarray:
    """By the declared types, so 3 in a float field is 3.0, and 2.5 in an int field is an error."""
    values = [
        (0 if field.target is None else address_of(field.target)) if isinstance(field, Pointer) else field
        for field in fields(arguments)
    ]
    return np.frombuffer(_packer(type(arguments)).pack(*values), np.int64)
