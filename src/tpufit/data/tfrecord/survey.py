"""What each feature looks like over all the records."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpufit.data.tfrecord.fields import as_text
from tpufit.data.tfrecord.messages import Record, Value, parse_tensor

MOST_CLASSES = 100_000
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_LONGEST_TEXT_CHECKED = 4096
_LONGEST_CLASS_NAME = 200


@dataclass
class Seen:
    """One feature.

    Attributes:
        kinds: How often it was "int", "float", "image", "tensor", "text", "bytes" or "strings".
        sizes: How often it had each shape, or for bytes each length.
        names: Its distinct values, while they could be class names.
    """

    kinds: Counter[str] = field(default_factory=Counter)
    sizes: Counter[Any] = field(default_factory=Counter)
    in_split: Counter[str] = field(default_factory=Counter)
    names: set[str] = field(default_factory=set)
    tensor_dtype: str = ""
    lowest: int = 0
    highest: int = 0

    @property
    def kind(self) -> str:
        return self.kinds.most_common(1)[0][0]

    @property
    def size(self) -> Any:
        return self.sizes.most_common(1)[0][0]

    @property
    def is_scalar(self) -> bool:
        return self.kind in ("int", "float") and self.size == (1,)

    def add(self, value: Value, split: str) -> None:
        self.in_split[split] += 1
        if isinstance(value, np.ndarray):
            kind, size = "int" if value.dtype.kind == "i" else "float", value.shape
            if kind == "int" and value.size:
                ends = (value[0], value[0]) if value.size == 1 else (value.min(), value.max())
                self.lowest = min(self.lowest, int(ends[0]))
                self.highest = max(self.highest, int(ends[1]))
        elif len(value) == 1:
            kind, size = self._look_into(value[0])
        else:
            kind, size = "strings", (len(value),)
        self.kinds[kind] += 1
        self.sizes[size] += 1

    def _look_into(self, content: bytes) -> tuple[str, tuple[int, ...]]:
        is_bmp = content[:2] == b"BM" and int.from_bytes(content[2:6], "little") == len(content)
        if content.startswith(_IMAGE_STARTS) or content[8:12] == b"WEBP" or is_bmp:
            return "image", ()
        if (tensor := parse_tensor(content)) is not None:
            self.tensor_dtype = self.tensor_dtype or tensor.dtype.name
            return "tensor", tensor.shape
        text = content[:_LONGEST_TEXT_CHECKED].decode(errors="replace")
        # The last character may have been cut in two.
        if "\ufffd" in text[:-1] or not "".join(text.split()).isprintable():
            return "bytes", (len(content),)
        if len(content) <= _LONGEST_CLASS_NAME and len(self.names) <= MOST_CLASSES:
            self.names.add(as_text(content))
        return "text", (len(content),)


class Survey:
    """The features of all records, the number of `records` in each split, and the `first`."""

    def __init__(self) -> None:
        self.features: defaultdict[str, Seen] = defaultdict(Seen)
        self.records: Counter[str] = Counter()
        self.first: Record = {}

    def add(self, record: Record, split: str) -> None:
        self.first = self.first or record
        self.records[split] += 1
        for name, value in record.items():
            self.features[name].add(value, split)

    def usual(self, split: str) -> dict[str, Seen]:
        """The features that most records of `split` have. A record without one is then bad."""
        return {
            name: seen
            for name, seen in sorted(self.features.items())
            if 2 * seen.in_split[split] > self.records[split]
        }
