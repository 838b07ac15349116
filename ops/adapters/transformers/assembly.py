"""Makes an experts' weight from a checkpoint's tensors, one expert at a time, by the model's own conversions.

transformers renames a checkpoint's tensors, stacks them and joins them, with other rules for each model type. Here its
rules run on a stack of one expert: on floats, or on the codes, the scales and the zero points in turn.
"""

import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from ..._core.dtypes import FLOATS, as_integers
from ...quantized.formats import FORMATS, WHOLE
from ...quantized.qtensor import QTensor
from .codes import Storage
from .files import OP, Lazy
from .published import Coded

Piece = Lazy | Coded
_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")
_MOVE_ROWS = (loading.MergeModulelist, loading.ErnieFuseAndSplitTextVisionExperts)


class Source:
    """The tensors that become one weight of the model.

    Attributes:
        pieces: For each of the converter's patterns: a stack of all experts, or one matrix for each, by their keys.
        target: Which of the converter's results the weight is.
    """

    def __init__(self, converter: Any, target: int = 0) -> None:
        self.converter = converter
        self.target = target
        self.pieces: dict[str, dict[str, Piece]] = defaultdict(dict)

    @property
    def keys(self) -> list[str]:
        return [key for pieces in self.pieces.values() for key in pieces]

    @property
    def all_pieces(self) -> list[Piece]:
        return [piece for pieces in self.pieces.values() for piece in pieces.values()]


def find_sources(model: Any, tensors: Mapping[str, Piece], conversions: Sequence[Any]) -> dict[str, Source]:
    """By the names of the model's weights."""
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()
    sources: dict[str, Source] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name = key
            pattern = None
        converter = by_pattern.get(pattern)
        targets = [""] if converter is None else converter.target_patterns
        for number, target in enumerate(targets):
            source = sources.setdefault(name.replace(targets[0], target), Source(converter, number))
            source.pieces[pattern or ""][key] = tensors[key]
    for name, tied in model.all_tied_weights_keys.items():
        if found := sources.get(name) or sources.get(tied):
            sources.setdefault(name, found)
            sources.setdefault(tied, found)
    return sources


def _description(piece: Piece) -> str:
    if isinstance(piece, Lazy):
        return f"{list(piece.shape)} of floats"
    return f"{list(piece.frame.shape)} of {Storage.of(_stacked(piece.frame))}"


def _stacked(q: QTensor) -> QTensor:
    """A matrix as a stack of one."""
    if q.ndim == 3:
        return q
    parts = [None if part is None else part[None] for part in (q.data, q.scale, q.zero_point)]
    return QTensor(*parts, q.format, (1, *q.block_shape), q.padding, q.is_centred)  # type: ignore[arg-type, call-arg]


class Assembly:
    """One weight of an experts module, whose tensors are checked.

    Args:
        name: Of the float weight in the model.
        weight: That weight, on the meta device.
        is_transposed: Whether it is `[experts, in, out]`.
    """

    def __init__(self, name: str, weight: Tensor, is_transposed: bool, source: Source, config: Any) -> None:
        self._name = name
        self._weight = weight
        self._is_transposed = is_transposed
        self._source = source
        self._config = config
        self._operations = source.converter.operations if source.converter else []
        self._targets = source.converter.target_patterns if source.converter else [""]
        self._first = source.target * len(weight)
        self._lists = {pattern: list(pieces.values()) for pattern, pieces in source.pieces.items()}
        for piece in source.all_pieces:
            if isinstance(piece, Lazy) and piece.dtype not in FLOATS:
                raise RuntimeError(f"{OP}: {piece.name} has dtype {piece.dtype}, but config.json has no scheme for it")
        for pattern, pieces in source.pieces.items():
            if "*" in pattern:
                self._check_list(pieces)
            elif len(pieces) > 1:
                raise RuntimeError(f"{OP}: the files hold {name} twice, as {' and '.join(pieces)}")
        self._check_shape()

    def _check_list(self, pieces: dict[str, Piece]) -> None:
        """That there is a matrix for each expert, and that all are alike. Each target has a run of the list."""
        head, _, tail = _NUMBER.fullmatch(next(iter(pieces))).groups()  # type: ignore[union-attr]
        expected = [f"{head}{number}{tail}" for number in range(len(self._weight) * len(self._targets))]
        if absent := [key for key in expected if key not in pieces]:
            raise RuntimeError(f"{OP}: the files hold no {absent[0]}")
        if extra := pieces.keys() - expected:
            raise RuntimeError(f"{OP}: the files hold {min(extra)}, but the config has {len(expected)} experts")
        own = expected[self._first : self._first + len(self._weight)]
        descriptions = {pieces[key].name: _description(pieces[key]) for key in own}
        usual, _ = Counter(descriptions.values()).most_common(1)[0]
        for name, description in descriptions.items():
            if description != usual:
                raise RuntimeError(f"{OP}: {name} is {description}, but that of the other experts is {usual}")

    def _samples(self) -> list[Any]:
        """For each pattern, the piece that has this weight's first expert."""
        return [pieces[self._first if "*" in pattern else 0] for pattern, pieces in self._lists.items()]

    def _check_shape(self) -> None:
        """By a conversion of the last expert, as floats on the meta device."""

        def frame(piece: Piece, rows: range | None) -> Tensor:
            whole = (piece if isinstance(piece, Lazy) else piece.floats()).meta()
            return whole if rows is None else whole[rows.start :]  # So a stack of too many experts shows.

        cause = None
        try:
            if self._convert(len(self._weight) - 1, frame, self._operations).shape == self._weight[:1].shape:
                return
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            cause = error
        found = " and ".join(f"{piece.name} is {_description(piece)}" for piece in self._samples())
        patterns = self._source.converter.source_patterns if self._source.converter else ()
        absent = "".join(f", and nothing matches {each}" for each in patterns if each not in self._lists)
        raise RuntimeError(f"{OP}: {self._name} is {list(self._weight.shape)}, but {found}{absent}") from cause

    def _convert(self, expert: int, get: Callable[[Any, range | None], Tensor], operations: Sequence[Any]) -> Tensor:
        """A stack of one expert, from what `get` gives for each of its pieces."""
        tensors: dict[str, Any] = {}
        for pattern, pieces in self._lists.items():
            if "*" in pattern:
                tensors[pattern] = [get(piece, None) for piece in pieces[expert :: len(self._weight)]]
            else:
                tensors[pattern] = [get(pieces[0], range(expert, expert + 1))]
        for operation in operations:
            tensors = operation.convert(
                tensors,
                source_patterns=self._source.converter.source_patterns,
                target_patterns=self._targets,
                full_layer_name=self._name,
                model=SimpleNamespace(get_parameter=lambda name: self._weight[:1]),
                config=self._config,
            )
        (result,) = tensors.values() if len(self._targets) == 1 else [tensors[self._targets[self._source.target]]]
        return result[0] if isinstance(result, list) else result

    def floats(self, expert: int) -> Tensor:
        """`[1, out, in]`, in the model's dtype."""
        weight = self._convert(expert, lambda piece, rows: piece.read(rows), self._operations).to(self._weight.dtype)
        return weight.mT if self._is_transposed else weight

    def keep(self) -> tuple[Storage, Callable[[int], QTensor]]:
        """How the checkpoint's own codes are stored, and the function that gives those of an expert."""
        pieces = self._samples()
        first = pieces[0]
        storage = Storage.of(_stacked(first.frame))
        for piece in self._source.all_pieces:
            if isinstance(piece, Lazy) or Storage.of(_stacked(piece.frame)) != storage:
                found = " and ".join(f"{each.name} is {_description(each)}" for each in (first, piece))
                raise RuntimeError(f"{OP}: one weight cannot keep two schemes, but {found}")
        operations = [each for each in self._operations if not isinstance(each, loading.Transpose)]
        flips = self._flips(first)
        for operation in operations:
            along_rows = isinstance(operation, (loading.Concatenate, loading.Interleave)) and operation.dim == 1
            if not (isinstance(operation, _MOVE_ROWS) or (along_rows and not (flips or first.is_transposed))):
                raise RuntimeError(f"{OP}: the codes of {first.name} cannot be kept through {operation}")
        if flips and FORMATS[storage.format].packing > 1:
            raise RuntimeError(f"{OP}: {first.name} is packed along its outputs, so its codes cannot be kept")
        heights = [piece.frame.shape[-2] for piece in pieces]
        if any(isinstance(each, loading.Interleave) for each in operations):
            storage = storage._replace(group_rows=1)
        elif len(pieces) > 1:  # Each piece must start a block.
            storage = storage._replace(group_rows=math.gcd(storage.group_rows or 0, *heights))
        block = storage.group_rows or sum(heights)
        if flips:
            storage = storage._replace(group_rows=storage.group_size, group_size=storage.group_rows)
        frame = storage.frame((self._weight.mT if self._is_transposed else self._weight)[:1].shape)

        def codes(expert: int) -> QTensor:
            data, *scales = self._parts(expert, operations)
            parts = [data, *(part[:, ::block] for part in scales)]
            fields: dict[str, Any] = {
                name: (part.mT if flips else part).view(getattr(frame, name).dtype)
                for name, part in zip(("data", "scale", "zero_point"), parts, strict=False)
            }
            return dataclasses.replace(frame, **fields)

        return storage, codes

    def _flips(self, piece: Coded) -> bool:
        """Whether the codes are `[in, out]`. Some transpositions apply only to a tensor of another shape."""
        is_fit = piece.floats().shape == self._weight.shape
        count = sum(
            isinstance(each, loading.Transpose) and not (each.check_dims and is_fit) for each in self._operations
        )
        return (count + piece.is_transposed + self._is_transposed) % 2 == 1

    def _parts(self, expert: int, operations: Sequence[Any]) -> list[Tensor]:
        """The bits of an expert's codes, and of its scales and any zero points for each row."""
        read: dict[str, list[Tensor]] = {}

        def get(piece: Coded, rows: range | None, part: int) -> Tensor:
            if piece.name not in read:
                q = piece.read(rows)
                block = q.block_shape[-2]
                owners = torch.arange(q.shape[-2]) // (q.shape[-2] if block == WHOLE else block)
                scales = [as_integers(each)[..., owners, :] for each in (q.scale, q.zero_point) if each is not None]
                read[piece.name] = [as_integers(q.data), *scales]
            return read[piece.name][part]

        first: Any = self._source.all_pieces[0]
        count = 2 if first.frame.zero_point is None else 3
        return [self._convert(expert, functools.partial(get, part=part), operations) for part in range(count)]
