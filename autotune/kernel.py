"""A launcher together with its candidate configs."""

import contextlib
import hashlib
import importlib
import json
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar

import torch

from . import devices, offline, store, tuning
from .entries import Config, DamagedError, Entry, Key, NewerFormatError, to_json
from .notices import warn_once
from .settings import CACHE_DIR, TUNE, XDG_CACHE_HOME, cache_dir

Result = TypeVar("Result")
Chooser = Callable[["Kernel[Any]", Sequence[Any]], Config]

_KERNELS: dict[str, "Kernel[Any]"] = {}
_MISSING: Config = {}  # Stands in a kernel's memory for a call that the store does not have.
_chooser: Chooser | None = None
_tuning = threading.RLock()  # Two threads that tuned at once would time each other.


def size_bucket(size: int) -> int:
    """The power of two at or above `size`, so that calls of about the same size share a config."""
    return 1 << (size - 1).bit_length() if size > 0 else 0


def kernels() -> dict[str, "Kernel[Any]"]:
    """The kernels that have been made so far, by name."""
    return dict(_KERNELS)


@contextlib.contextmanager
def chosen_by(chooser: Chooser) -> Iterator[None]:
    """Has every kernel in the process get its config from `chooser(kernel, args)`. The commands see calls this way."""
    global _chooser
    previous, _chooser = _chooser, chooser
    try:
        yield
    finally:
        _chooser = previous
        _forget_choices()  # It may have changed the store.


class Kernel(Generic[Result]):
    """Calls `launch(*args, **config)` with the best known config for the arguments.

    Args:
        name: Unique, such as `"segment_reduce.triton"`.
        launch: Takes a tensor first, allocates its own results, writes all of them, and returns a tensor, `None` or a
            tuple of these. It changes no argument and draws no random number, so it can be run any number of times.
        compiler: What compiles the kernel; its version is part of the key.
        candidates: The configs to choose from. The first is the default.
        bucket: From the arguments, a dict of the dtypes, options and bucketed sizes that the choice depends on. It runs
            on every call, always gives the same keys, and reads no tensor's values.
        sources: The modules whose text decides the kernel's speed; their hash is part of the key.
    """

    def __init__(
        self,
        name: str,
        launch: Callable[..., Result],
        *,
        compiler: Literal["triton", "numba"],
        candidates: Sequence[Config],
        bucket: Callable[..., Mapping[str, Any]],
        sources: Sequence[ModuleType],
    ) -> None:
        self.name = name
        self.launch = launch
        self.compiler = compiler
        self.candidates = tuple(candidates)
        self.bucket = bucket
        self.sources = tuple(sources)
        self.source_hash = _hash(b"".join(map(_text, self.sources)))  # Now, while the files are what was imported.
        self.candidates_hash = _hash(to_json([dict(config) for config in self.candidates], sort_keys=True).encode())
        self._forced: Config | None = None
        self._chosen: dict[Hashable, Config] = {}
        _KERNELS[name] = self

    def __call__(self, *args: Any) -> Result:
        return self.launch(*args, **self.config(*args))

    def config(self, *args: Any) -> Config:
        """The config for a call. Only the first call of a kind looks at the store, or tunes."""
        if self._forced is not None:
            return self._forced
        if _chooser is not None:
            return _chooser(self, args)
        mode = TUNE.get()
        if mode == "off" or torch.are_deterministic_algorithms_enabled():
            return self.candidates[0]
        gpu = args[0].get_device()
        place = gpu if gpu >= 0 else -torch.get_num_threads()
        kind = (CACHE_DIR.raw(), XDG_CACHE_HOME.raw(), place, *self.bucket(*args).values())
        config = self._chosen.get(kind)
        if config is _MISSING and not self._tunes_under(mode):
            return self.candidates[0]
        return self._choose(kind, mode, args) if config is None or config is _MISSING else config

    @contextlib.contextmanager
    def forced(self, config: Config) -> Iterator[None]:
        """Has every call in the process use `config`, whatever is set or stored. For tests and benchmarks."""
        previous, self._forced = self._forced, config
        try:
            yield
        finally:
            self._forced = previous

    def key(self, *args: Any) -> Key:
        """What the config of this call is stored under."""
        device = args[0].device
        interpreted = self.compiler == "triton" and (device.type != "cuda" or any(map(_is_interpreted, self.sources)))
        return Key(
            kernel=self.name,
            source=self.source_hash,
            candidates=self.candidates_hash,
            device=devices.INTERPRETER if interpreted else devices.name(device),
            compiler=f"{self.compiler} {importlib.import_module(self.compiler).__version__}",
            bucket=json.loads(to_json(dict(self.bucket(*args)))),
        )

    def _tunes_under(self, mode: str) -> bool:
        return mode == "online" or (mode == "auto" and self.compiler == "triton")

    def _choose(self, kind: Hashable, mode: str, args: Sequence[Any]) -> Config:
        if offline.is_active():
            return self.candidates[0]
        folder, key = cache_dir(), self.key(*args)
        with _surviving_faults(folder, key):
            if (entry := store.read(folder / key.file_name)) and entry.config in self.candidates:
                self._chosen[kind] = self._candidate(entry)
        config = self._chosen.setdefault(kind, _MISSING)
        if config is _MISSING and self._tunes_under(mode) and not devices.is_capturing_or_tracing(args[0].device):
            with _tuning:
                if (config := self._chosen.get(kind, _MISSING)) is _MISSING:
                    config = self._chosen[kind] = self._tune(folder, key, args)
        return self.candidates[0] if config is _MISSING else config

    def _tune(self, folder: Path, key: Key, args: Sequence[Any]) -> Config:
        try:
            entry = tuning.tune(key, self.launch, self.candidates, args)
        except tuning.InconclusiveError as error:
            warn_once((self.name, "inconclusive"), f"cannot tune {self.name} ({error}); using its default config")
            return self.candidates[0]
        for config, fault in entry.dropped.items():
            warn_once((self.name, config), f"dropped the config {config} of {self.name}: {fault}")
        with _surviving_faults(folder, key):
            entry = store.write(folder, entry, keep=lambda present: present.config in self.candidates)
        return self._candidate(entry)

    def _candidate(self, entry: Entry) -> Config:
        """This kernel's own copy of the entry's config, so that no stored value ever reaches a launch."""
        return self.candidates[self.candidates.index(entry.config)]


@contextlib.contextmanager
def _surviving_faults(folder: Path, key: Key) -> Iterator[None]:
    """Turns each kind of fault of a store into one warning."""
    path = folder / key.file_name
    try:
        yield
    except DamagedError as error:
        warn_once((folder, "damaged"), f"ignoring {path}: {error}; `python -m autotune prune` removes damaged entries")
    except NewerFormatError as error:
        warn_once((folder, "newer"), f"ignoring {path}: {error}")
    except OSError as error:
        message = f"cannot use the cache {folder} ({error.strerror or error}); tuned configs last for this process only"
        warn_once((folder, "unusable"), message)


def _text(module: ModuleType) -> bytes:
    """Without its name or line ends, so that a checkout and an installed wheel share their entries."""
    return Path(str(module.__file__)).read_bytes().replace(b"\r\n", b"\n")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _is_interpreted(module: ModuleType) -> bool:
    """Triton reads `TRITON_INTERPRET` when a kernel is defined, so the kernels know and the environment may not."""
    return any(type(member).__name__ == "InterpretedFunction" for member in vars(module).values())


def _forget_choices() -> None:
    for kernel in kernels().values():
        kernel._chosen.clear()


def _start_afresh() -> None:
    """A forked child has other threads than its parent had, and one of those may have held the lock."""
    global _tuning
    _tuning = threading.RLock()
    _forget_choices()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
