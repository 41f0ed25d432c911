"""Learn what a source gives from its first items, in a few seconds at most."""

import contextlib
import itertools
import random
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tpufit.data.columns import Arrays, Column, with_roles
from tpufit.data.python_data.readers import Indexed, OneShot, Reader, is_instance
from tpufit.errors import TpufitError

_MOST_ITEMS = 64
_MOST_BYTES = 64 << 20
_MOST_SECONDS = 2.0
_MOST_IMAGE_CHANNELS = 4


@dataclass(frozen=True)
class Sample:
    """Some items, at least one, starting with the first.

    Attributes:
        seconds: How long they took to read.
        is_random: True if the source was seen to be random. False proves nothing.
    """

    items: list[Arrays]
    seconds: float
    is_random: bool

    @property
    def is_slow(self) -> bool:
        return self.seconds > _MOST_SECONDS


def take_sample(reader: Reader) -> Sample:
    states, started = _random_states(), time.perf_counter()
    items: list[Arrays] = []
    size = 0
    with contextlib.closing(reader.items()) as stream:
        # Stopping short of the end keeps a look from counting as an epoch.
        for _, arrays in itertools.islice(stream, min(_MOST_ITEMS, reader.length or _MOST_ITEMS)):
            items.append(arrays)
            size += sum(array.nbytes for array in arrays.values())
            if size > _MOST_BYTES or time.perf_counter() - started > _MOST_SECONDS:
                break
    seconds = time.perf_counter() - started
    if not items:
        hint = "It may have been used up: pass the function that makes it."
        raise TpufitError(
            "no-examples",
            f"Nothing came out of {reader.name}.",
            hint if isinstance(reader, OneShot) else "Check the paths and filters that it uses.",
        )
    # A DataLoader draws a seed for its workers even when nothing in it is random.
    is_random = not is_instance(reader.source, "torch", "DataLoader") and _random_states() != states
    if not is_random and seconds < _MOST_SECONDS:
        is_random = not repeats(reader, items)
    return Sample(items, seconds, is_random)


def repeats(reader: Reader, items: Sequence[Arrays]) -> bool:
    """Whether reading the source again begins with `items`."""
    with contextlib.closing(reader.items()) as stream:
        return all(digest(old) == digest(new) for old, (_, new) in zip(items, stream, strict=False))


def digest(arrays: Arrays) -> str:
    hashed = xxhash.xxh3_64()
    for name, array in arrays.items():
        hashed.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()


def _random_states() -> list[Any]:
    _, keys, position, *_ = np.random.get_state()
    states = [random.getstate(), np.asarray(keys).tobytes(), position]
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        states.append(torch.get_rng_state().numpy().tobytes())  # type: ignore[union-attr]
    return states


def gives_batches(reader: Reader, items: Sequence[Arrays], like: Mapping[str, Column]) -> bool:
    """Tell batches from examples: by the source's type, then by `like`, then by the shapes."""
    if reader.batched is not None:
        return reader.batched
    leading = [{array.shape[:1] for array in item.values()} for item in items]
    if any(len(sizes) > 1 or () in sizes for sizes in leading):
        return False
    first = items[0]
    inputs = with_roles(first, "x")
    for name in inputs.keys() & like.keys():
        return bool(inputs[name].ndim > len(like[name].shape))
    if isinstance(reader, Indexed):
        stated = getattr(reader.source, "batch_size", None)
        return hasattr(reader.source, "on_epoch_end") or leading[0] == {(stated,)}
    if all(array.ndim == 1 for array in inputs.values()):
        return _is_batched_tf_dataset(reader.source, leading)
    return not _is_image_with_mask(first)


def _is_batched_tf_dataset(source: Any, leading: Sequence[set[tuple[int, ...]]]) -> bool:
    """`batch` leaves the leading axis unknown, though it is the same for all but the last."""
    spec = getattr(source, "element_spec", None)
    while isinstance(spec, tuple | dict):
        spec = next(iter(spec.values())) if isinstance(spec, dict) else spec[0]
    is_unknown = spec is not None and spec.shape.rank == 1 and spec.shape[0] is None
    return is_unknown and len(set().union(*leading[:-1])) <= 1


def _is_image_with_mask(item: Arrays) -> bool:
    """One image, alone or with targets for each pixel, has a first axis in common too."""
    x = next(iter(with_roles(item, "x").values()))
    is_image = x.ndim == 3 and x.shape[2] <= _MOST_IMAGE_CHANNELS and x.shape[0] == x.shape[1]
    return is_image and all(array.shape[:2] == x.shape[:2] for array in item.values())
