"""A launcher together with its candidate configs."""

import contextlib
import functools
import hashlib
import importlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from . import code_store, devices, gpus, offline, store, tuning
from .entries import Config, DamagedError, Entry, Key, NewerFormatError, to_json
from .notices import reraise_if_from_a_signal, warn_once
from .settings import TUNE, cache_dir, outdate_launchers

Launcher = Callable[..., Any]
Chooser = Callable[["Kernel", Key, Launcher, Sequence[Any]], Config]
_Candidate = TypeVar("_Candidate", bound=NamedTuple)

# Of the sizes, for a borrowed config. Further away, the best tiles and number of programs are others.
_MOST_DOUBLINGS = 2

# An H100's rates, and about what the host takes to queue a call. A quicker kernel ends before the next one is queued.
_BYTES_PER_SECOND = 3e12
_OPERATIONS_PER_SECOND = 6e14
_LEAST_TUNED_SECONDS = 1e-4

_KERNELS: dict[str, "Kernel"] = {}
_chooser: Chooser | None = None
_tuning = threading.RLock()  # Two threads that tuned at once would time each other.


class Bucket(NamedTuple):
    """What the choice of a config depends on."""

    device: torch.device
    exact: Mapping[str, Any]  # A stored config serves only calls that match these, such as dtypes and options.
    sizes: Mapping[str, int]  # Powers of two. On a GPU, a call may borrow the config of nearby sizes.
    is_large: bool  # Whether `auto` tunes it, which stalls the user's step for seconds. See `is_worth_tuning`.

    @property
    def values(self) -> dict[str, Any]:
        return {**self.exact, **self.sizes}


def is_worth_tuning(moved_bytes: int, operations: int = 0) -> bool:
    """Whether a kernel with so much to move and to multiply keeps a GPU busy for long enough that its config shows."""
    return max(moved_bytes / _BYTES_PER_SECOND, operations / _OPERATIONS_PER_SECOND) >= _LEAST_TUNED_SECONDS


def size_bucket(size: int) -> int:
    """The power of two at or above `size`, so that calls of about the same size share a config."""
    return 1 << (size - 1).bit_length() if size > 0 else 0


def kernels() -> dict[str, "Kernel"]:
    """The kernels that have been made so far, by name."""
    return dict(_KERNELS)


@contextlib.contextmanager
def chosen_by(chooser: Chooser) -> Iterator[None]:
    """Has each launch in the process get its config from `chooser(kernel, key, launch, args)`, as the commands do."""
    global _chooser
    previous = _chooser
    _chooser = chooser
    outdate_launchers()
    try:
        yield
    finally:
        _chooser = previous
        _forget_choices()  # It may have changed the store.


def config_first(launch: Launcher) -> Callable[..., Launcher]:
    """The `prepare` of a launcher that has nothing to prepare, and takes its config as its first argument."""
    return functools.partial(functools.partial, launch)


class Kernel:
    """Binds a launcher to the best known config for a `Bucket` of calls.

    Args:
        name: Unique, such as `"segment_reduce"`. The compiler's name is added.
        prepare: `prepare(config, *facts)` gives the launcher. That takes a tensor first, allocates its own results,
            writes all of them, and returns a tensor, `None` or a tuple of these. It changes no argument and draws no
            random number, so it can be run any number of times.
        candidates: The configs to choose from, named tuples of ints.
        default: Gives the default among them for a bucket's `values`. Without it, that is the first.
        compiler: What compiles the kernel; its version is part of the key.
        source: The folder of the code that decides the kernel's speed; its hash is part of the key.
        interpreted: Whether Triton's interpreter runs it, whatever device holds the tensors.
        variants: `variants(*facts)` gives further launchers of the same arguments, whose results are not used. They
            reach the code that depends on what a workload line leaves open, for `warm` and `verify` to see it all.
    """

    def __init__(
        self,
        name: str,
        prepare: Callable[..., Launcher],
        candidates: Sequence[_Candidate],
        *,
        compiler: Literal["triton", "llvmlite"],
        source: Path,
        interpreted: bool = False,
        default: Callable[[Mapping[str, Any]], _Candidate] | None = None,
        variants: Callable[..., Sequence[Launcher]] = lambda *facts: (),
    ) -> None:
        self.name = f"{name}.{compiler}"
        self.prepare = prepare
        self.compiler = compiler
        self.candidates: tuple[Config, ...] = tuple(candidate._asdict() for candidate in candidates)
        self.source_hash = _hash(b"".join(map(_text, sorted(source.glob("*.py")))))  # Now, as they were imported.
        self.candidates_hash = _hash(to_json(self.candidates, sort_keys=True).encode())
        self._config_type: Any = type(candidates[0])
        self._interpreted = interpreted
        self._default = default
        self._variants = variants
        self._forced: Config | None = None
        self._known: dict[Path, Entry | None] = {}  # What this process has read or tuned, and what it has missed.
        self._inconclusive: set[Path] = set()
        _KERNELS[self.name] = self

    def bind(self, bucket: Bucket, *facts: Any) -> Launcher:
        """The launcher for such calls, until `settings.epoch` or a setting changes.

        One that has to tune does so at its first call, on that call's arguments, and then outdates all launchers.
        """
        prepared = functools.cache(lambda **config: self.prepare(self._config_type(**config), *facts))

        def launch(*args: Any, **config: int) -> Any:
            return prepared(**config)(*args)

        def launch_chosen(chooser: Chooser, *args: Any) -> Any:
            for variant in self._variants(*facts) if code_store.is_watching() else ():
                variant(*args)
            return launch(*args, **chooser(self, self.key(bucket), launch, args))

        if self._forced is not None:
            return prepared(**self._forced)
        chooser = _chooser
        if chooser is not None:
            return functools.partial(launch_chosen, chooser)
        if _takes_defaults():
            return prepared(**self.default(bucket.values))
        if (config := self._known_config(bucket)) is not None:
            return prepared(**config)
        return lambda *args: launch(*args, **self._tuned(bucket, launch, args))

    def will_tune(self, bucket: Bucket) -> bool:
        """Whether a launcher that is bound now may measure the candidates on the arguments of its first call."""
        if self._forced is not None or _chooser is not None:
            return self._forced is None
        return not _takes_defaults() and self._known_config(bucket) is None

    def default(self, values: Mapping[str, Any]) -> Config:
        """The config of a call that is not tuned. `values` are those of its `Bucket`, or the `bucket` of its `Key`."""
        return self.candidates[0] if self._default is None else self._default(values)._asdict()

    def default_first(self, values: Mapping[str, Any]) -> list[Config]:
        """The candidates, as the tuner takes them."""
        default = self.default(values)
        return [default, *(config for config in self.candidates if config != default)]

    @contextlib.contextmanager
    def forced(self, config: Config) -> Iterator[None]:
        """Has every call in the process use `config`, whatever is set or stored. For tests and benchmarks."""
        previous = self._forced
        self._forced = config
        outdate_launchers()
        try:
            yield
        finally:
            self._forced = previous
            outdate_launchers()

    def key(self, bucket: Bucket) -> Key:
        """What the config of such calls is stored under."""
        interpreted = self._interpreted or (self.compiler == "triton" and gpus.gpu_of(bucket.device) is None)
        return Key(
            kernel=self.name,
            source=self.source_hash,
            candidates=self.candidates_hash,
            device=devices.INTERPRETER if interpreted else devices.name(bucket.device),
            compiler=f"{self.compiler} {importlib.import_module(self.compiler).__version__}",
            bucket=json.loads(to_json(bucket.values)),
        )

    def _known_config(self, bucket: Bucket) -> Config | None:
        """The config for a bucket, unless that has to be tuned first."""
        mode = TUNE.get()
        key = self.key(bucket)
        path = cache_dir() / key.file_name
        on_gpu = self.compiler == "triton"
        if path not in self._known:
            self._read(path)
            with _surviving_faults(path):
                for other in store.files(path.parent) if on_gpu else ():
                    if other.name.startswith(self.name) and other not in self._known:
                        self._read(other)
        entry = self._known.get(path)
        if entry is None and on_gpu and mode != "online":
            entry = self._nearest(path.parent, key, bucket.sizes)
        if entry is not None:  # This kernel's own copy, so that no stored value ever reaches a launch.
            return self.candidates[self.candidates.index(entry.config)]
        tunes = mode == "online" or (mode == "auto" and on_gpu and bucket.is_large)
        return None if tunes and path not in self._inconclusive else self.default(bucket.values)

    def _read(self, path: Path) -> None:
        self._known.setdefault(path, None)
        with _surviving_faults(path):
            if (entry := store.read(path)) and entry.config in self.candidates:
                self._known[path] = entry

    def _nearest(self, folder: Path, key: Key, sizes: Mapping[str, int]) -> Entry | None:
        """Of the entries that differ only in their sizes, the one that is the fewest doublings away, if few."""

        def doublings(entry: Entry) -> float:
            ratios = [max(entry.key.bucket[name], 1) / max(size, 1) for name, size in sizes.items()]
            return sum(abs(math.log2(ratio)) for ratio in ratios)

        def differs_in_sizes_only(other: Key) -> bool:
            has_sizes = all(type(other.bucket.get(name)) is int for name in sizes)
            return has_sizes and replace(other, bucket={**other.bucket, **sizes}) == key

        entries = [entry for path, entry in list(self._known.items()) if entry and path.parent == folder]
        near = [entry for entry in entries if differs_in_sizes_only(entry.key) and doublings(entry) <= _MOST_DOUBLINGS]
        return min(near, key=lambda entry: (doublings(entry), entry.key.file_name), default=None)

    def _tuned(self, bucket: Bucket, launch: Launcher, args: Sequence[Any]) -> Config:
        if devices.is_capturing_or_tracing(bucket.device):
            return self.default(bucket.values)
        with _tuning:
            if self._known_config(bucket) is None:  # Or else another thread was first.
                self._tune(self.key(bucket), launch, args)
                outdate_launchers()
            return self._known_config(bucket) or self.default(bucket.values)

    def _tune(self, key: Key, launch: Launcher, args: Sequence[Any]) -> None:
        path = cache_dir() / key.file_name
        try:
            entry = tuning.tune(key, launch, self.default_first(key.bucket), args)
        except tuning.InconclusiveError as error:
            warn_once((self.name, "inconclusive"), f"cannot tune {self.name} ({error}); using its default config")
            self._inconclusive.add(path)
            return
        self._known[path] = entry
        for config, fault in entry.dropped.items():
            warn_once((self.name, config), f"dropped the config {config} of {self.name}: {fault}")
        with _surviving_faults(path):
            self._known[path] = store.write(path.parent, entry, keep=lambda present: present.config in self.candidates)


def _takes_defaults() -> bool:
    return TUNE.get() == "off" or torch.are_deterministic_algorithms_enabled() or offline.is_active()


@contextlib.contextmanager
def _surviving_faults(path: Path) -> Iterator[None]:
    """Turns a store's faults into one warning for each cause."""
    folder = path.parent
    try:
        yield
    except DamagedError as error:
        warn_once((folder, "damaged"), f"ignoring {path}: {error}; `python -m autotune prune` removes damaged entries")
    except NewerFormatError as error:
        warn_once((folder, "newer"), f"ignoring {path}: {error}")
    except OSError as error:
        reraise_if_from_a_signal(error)
        message = f"cannot use the cache {folder} ({error.strerror or error}); tuned configs last for this process only"
        warn_once((folder, "unusable"), message)


def _text(path: Path) -> bytes:
    """Without its name or line ends, so that a checkout and an installed wheel share their entries."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _forget_choices() -> None:
    for kernel in kernels().values():
        kernel._known.clear()
    outdate_launchers()


def _reset_after_fork() -> None:
    """A forked child has other threads than its parent had, and one of those may have held the lock."""
    global _tuning
    _tuning = threading.RLock()
    _forget_choices()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
