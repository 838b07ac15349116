"""Turns the JSON values of a workload line into the types of its dataclass, as people spell them."""

import itertools
import json
import math
import re
import types
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Literal, Union, get_args, get_origin

import torch

_MOST_ITEMS = 64
_MOST_CALLS = 4096
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_RANGE = 'a range of sizes that rises, as in {"from": 1e3, "to": 1e6}'
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def alternatives(value: Any) -> list[Any]:
    """What `value` stands for. A range, also within a list, stands for both ends of each size bucket in it."""
    if isinstance(value, list) and len(value) <= _MOST_ITEMS:
        return combinations([alternatives(item) if isinstance(item, dict) else [item] for item in value])
    if not isinstance(value, dict):
        return [value]
    if value.keys() != {"from", "to"}:
        raise _unexpected(value, _RANGE)
    low = _integer(value["from"])
    high = _integer(value["to"])
    if not 0 <= low <= high:
        raise _unexpected(value, _RANGE)
    edges = {low, high, 1, *(2**power + above for power in range(63) for above in (0, 1))}
    return [str(size) for size in sorted(edges, reverse=True) if low <= size <= high]


def combinations(choices: Sequence[Sequence[Any]]) -> list[list[Any]]:
    if (count := math.prod(map(len, choices))) > _MOST_CALLS:
        raise ValueError(f"the ranges stand for {count:,} calls, and the limit is {_MOST_CALLS:,}; narrow them")
    return list(map(list, itertools.product(*choices)))


def convert(value: Any, annotation: Any) -> Any:
    """`value` as the type `annotation`. Numbers arrive as their text, so none has been rounded. Raises `ValueError`."""
    origin = get_origin(annotation)
    options = get_args(annotation)
    if origin in (Union, types.UnionType):
        (other,) = (option for option in options if option is not types.NoneType)
        return None if value is None else convert(value, other)
    if origin is Literal:
        return choose(value, options)
    if origin is tuple:
        if not isinstance(value, list) or len(value) > _MOST_ITEMS:
            raise _unexpected(value, f"a list of at most {_MOST_ITEMS} integers")
        return tuple(convert(item, options[0]) for item in value)
    return {int: _integer, bool: _truth, str: _word, torch.dtype: _dtype}[annotation](value)


def choose(value: Any, options: Iterable[Any]) -> Any:
    named = {str(option).lower(): option for option in options}
    if not isinstance(value, str) or _word(value) not in named:
        raise _unexpected(value, f"one of {', '.join(named)}")
    return named[_word(value)]


def _word(value: Any) -> str:
    if not isinstance(value, str):
        raise _unexpected(value, "a string")
    return value.strip().lower().removeprefix("torch.")


def _integer(value: Any) -> int:
    text = value.strip() if isinstance(value, str) else ""
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        raise _unexpected(value, "an integer without a thousands separator or decimals")
    if not re.fullmatch(r"[+-]?\d+(\.\d*)?([eE][+-]?\d{1,4})?", text):
        raise _unexpected(value, "an integer")
    number = Decimal(text)
    if not -(2**63) <= number < 2**63:
        raise _unexpected(value, "an integer of at most 64 bits")
    if number != int(number):
        raise _unexpected(value, "an integer")
    return int(number)


def _truth(value: Any) -> bool:
    truth = _TRUTHS.get(str(value).strip().lower())
    if truth is None:
        raise _unexpected(value, "true or false")
    return truth


def _dtype(value: Any) -> torch.dtype:
    name = _word(value) if isinstance(value, str) else ""
    dtype = vars(torch).get(_SHORT_DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise _unexpected(value, "a dtype such as float32 or bfloat16")
    return dtype


def _unexpected(value: Any, expected: str) -> ValueError:
    shown = json.dumps(value, ensure_ascii=False)
    return ValueError(f"expected {expected}, got {shown if len(shown) <= 60 else shown[:57] + '...'}")
