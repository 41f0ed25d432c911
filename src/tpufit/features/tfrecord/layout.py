"""How the features of a record become columns: inferred, or as `tfrecord.json` stores it."""

import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

import numpy as np

from tpufit.columns import Column, convert
from tpufit.errors import TpufitError, option
from tpufit.features.bad_files import bad_file
from tpufit.features.ids import is_named_as_id
from tpufit.features.spec import FeatureSpec, image_spec
from tpufit.features.tasks import MOST_CLASSES, guess_task
from tpufit.features.tfrecord.wire_format import MOST_RECORD_BYTES, Record, Value, parse_tensor
from tpufit.files import read_manifest

DESCRIPTION_FILE = "tfrecord.json"
DESCRIPTION_VERSION = 1

_FIX = "Remove the record, or pack files with other features separately."
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_LONGEST_TEXT_CHECKED = 4096
_LONGEST_CLASS_NAME = 200
_LABEL_WORDS = ("label", "labels", "target", "targets", "class", "y", "category")
_ENDS_A_LABEL = frozenset(_LABEL_WORDS) - {"y"}
_ID_NAMES = ("id", "imageid", "imagename", "filename", "imagefilename", "exampleid", "name", "key")
_SIDE_WORDS = (("height", "rows"), ("width", "cols"), ("depth", "channels"))
_INT32 = np.iinfo(np.int32)

_Coding = Literal["numbers", "padded", "raw", "tensor", "image", "class_name"]


@dataclass(frozen=True)
class Field:
    """One column.

    Attributes:
        features: The feature that holds it, or several scalars to put side by side.
        encoding: "padded" is numbers, filled up with zeros; "raw" is little-endian bytes.
        shape: -1 for a size that varies, which `shape_features` or the content then give.
    """

    features: tuple[str, ...]
    encoding: _Coding
    dtype: str
    shape: tuple[int, ...]
    shape_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """What a set of files holds.

    Attributes:
        splits: The columns of each split; "" is the training part.
        remarks: What was changed or is missing, for the user.
        unused: The features that no column holds.
    """

    splits: dict[str, dict[str, Field]]
    id_feature: str | None
    classes: tuple[str, ...] | None
    spec: FeatureSpec | None
    remarks: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    @functools.cached_property
    def _class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes or ())}

    def example(
        self, split: str, record: Record, read_image: Callable[[bytes, str], Any], where: str
    ) -> dict[str, Any]:
        """`read_image` takes the bytes of an image file, and `where`."""
        example = {}
        for column, field in self.splits[split].items():
            what = ", ".join(map(repr, field.features))
            try:
                example[column] = self._decode(field, record, read_image, where)
            except KeyError as error:
                problem = f"it has no feature {error}, only {sorted(record)[:20]}"
                raise bad_file(where, problem, _FIX) from None
            except ValueError as error:
                raise bad_file(where, f"{what} {error}", _FIX) from None
        return example

    def id_of(self, record: Record) -> str | None:
        return None if self.id_feature is None else as_id(record.get(self.id_feature, []))

    def _decode(
        self, field: Field, record: Record, read_image: Callable[[bytes, str], Any], where: str
    ) -> Any:
        values = [record[name] for name in field.features]
        if field.encoding in ("numbers", "padded"):
            return _numbers(field, values, _shape(field, record))
        if not isinstance(values[0], list) or len(values[0]) != 1:
            raise ValueError("is not one byte string, as it is in the other records")
        content = values[0][0]
        if field.encoding == "image":
            return read_image(content, where)
        if field.encoding == "class_name":
            if _as_text(content) not in self._class_indices:
                raise ValueError(f"is {content!r:.100}, which is not a class")
            return np.int32(self._class_indices[_as_text(content)])
        if field.encoding == "tensor":
            return _tensor(field, content)
        dtype, shape = np.dtype(field.dtype).newbyteorder("<"), _shape(field, record)
        if len(content) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"has {len(content):,} bytes, which is not {field.dtype}{list(shape)}")
        return np.frombuffer(content, dtype).reshape(shape)


def load_description(folder: Path) -> dict[str, Any]:
    fix = "Rename or remove that file."
    return read_manifest(folder / DESCRIPTION_FILE, "tfrecord", DESCRIPTION_VERSION, fix)


def as_id(value: Value) -> str:
    if len(value) != 1:
        return ""
    return _as_text(value[0]) if isinstance(value, list) else str(value[0])


@dataclass
class _Seen:
    """One feature.

    Attributes:
        kinds: How often it was "int", "float", "image", "tensor", "text", "bytes" or "strings".
        sizes: How often it had each shape, or for bytes each length.
        names: Its distinct values, while they could be class names.
    """

    kinds: Counter[str] = dataclasses.field(default_factory=Counter)
    sizes: Counter[Any] = dataclasses.field(default_factory=Counter)
    in_split: Counter[str] = dataclasses.field(default_factory=Counter)
    names: set[str] = dataclasses.field(default_factory=set)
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

    @property
    def task(self) -> str | None:
        """What its numbers would ask for as the label."""
        if len(self.sizes) == 1 if self.kind == "float" else self.is_scalar:
            return guess_task(np.array([[self.lowest], [self.highest]], self.kind), "records")
        return None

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

    def join(self, later: "_Seen") -> None:
        self.kinds.update(later.kinds)
        self.sizes.update(later.sizes)
        self.in_split.update(later.in_split)
        if len(self.names) <= MOST_CLASSES:
            self.names |= later.names
        self.tensor_dtype = self.tensor_dtype or later.tensor_dtype
        self.lowest, self.highest = min(self.lowest, later.lowest), max(self.highest, later.highest)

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
            self.names.add(_as_text(content))
        return "text", (len(content),)


class RecordSurvey:
    """The features of all records, the number of `records` in each split, and the `first`."""

    def __init__(self) -> None:
        self.features: defaultdict[str, _Seen] = defaultdict(_Seen)
        self.records: Counter[str] = Counter()
        self.first: Record = {}

    def add(self, record: Record, split: str) -> None:
        self.first = self.first or record
        self.records[split] += 1
        for name, value in record.items():
            self.features[name].add(value, split)

    def usual(self, split: str) -> dict[str, _Seen]:
        """The features that most records of `split` have. A record without one is then bad."""
        return {
            name: seen
            for name, seen in sorted(self.features.items())
            if 2 * seen.in_split[split] > self.records[split]
        }


def infer_layout(survey: RecordSurvey, label: str | None, size: Sequence[int] | None) -> Layout:
    features = survey.usual("")
    rest = dict(features)
    label = _choose_label(features, label)
    id_feature = _named({n: s for n, s in rest.items() if n != label}, _ID_NAMES)
    id_feature = id_feature or next(
        (
            name
            for name, seen in rest.items()
            if name != label and is_named_as_id(name) and seen.kind == "text"
            if len(seen.names) >= min(seen.in_split.total(), MOST_CLASSES)
        ),
        None,
    )
    target = rest.pop(label) if label is not None else None
    rest.pop(id_feature or "", None)

    fields = _inputs(rest, survey.first)
    if not fields:
        raise TpufitError(
            "no-examples",
            f"No feature holds images or numbers to train on; most records have {_list(features)}.",
            "Text in TFRecord files is not tokenised: pack it from a CSV or JSON Lines file.",
        )
    used = {name for f in fields.values() for name in (*f.features, *f.shape_features)}
    for name, seen in rest.items():
        is_everywhere = seen.in_split.total() == survey.records.total()
        if name not in used and is_everywhere and seen.is_scalar and len(seen.sizes) == 1:
            fields[f"extra/{quote(name, safe=' ')}"] = _number_field(name, seen)
            used.add(name)

    classes, task = None, None
    if label is not None and target is not None:
        fields["y"], classes, task = _target(label, target)
    splits = {
        split: {c: f for c, f in fields.items() if c != "y" or label in survey.usual(split)}
        for split in survey.records
    }
    spec = _spec(fields, size, task, label, id_feature)
    remarks = [
        f"{f.features[0]} varies in length, and is padded with zeros to {f.shape[0]:,}."
        for f in fields.values()
        if f.encoding == "padded"
    ]
    if any(column.startswith("extra/") for column in fields):
        remarks.append("The extra/ columns are stored, but do not reach the model.")
    if label is None:
        remarks.append(
            f"No feature was taken as the label. Name one with {option('label_column')}."
        )
    unused = sorted(survey.features.keys() - used - {label, id_feature})
    return Layout(splits, id_feature, classes, spec, tuple(remarks), tuple(unused))


def id_feature_of(survey: RecordSurvey, trained: str | None) -> str | None:
    return _named(survey.usual(""), [*(["".join(_words(trained))] if trained else []), *_ID_NAMES])


def fields_for_model(
    survey: RecordSurvey, inputs: Mapping[str, Column], spare: Collection[str]
) -> dict[str, Field]:
    """The features that give a trained model its `inputs`, chosen as they were for its training.

    Args:
        spare: Features that are known to be ids or labels.
    """
    features = survey.usual("")
    named = {column: unquote(column.removeprefix("x/")) for column in inputs}
    named |= {column: column for column in inputs if column in features}
    if all(name in features for name in named.values()) and not _is_row(inputs, features):
        found = {
            column: _inputs({name: features[name]}, survey.first).get("x")
            or Field((name,), "raw", "uint8", ())  # Bytes can happen to read as text.
            for column, name in named.items()
        }
        return {c: _fitted(field, inputs[c], features, survey) for c, field in found.items()}
    rest = {name: seen for name, seen in features.items() if name not in spare}
    rest.pop(_named(rest, _ID_NAMES) or "", None)
    unlabelled = {n: seen for n, seen in rest.items() if not _is_named_as_label(n)}
    # Test records seldom have the label, so a guess at it would take an input away.
    nameless = {n: seen for n, seen in unlabelled.items() if not is_named_as_id(n)}
    for candidates in (unlabelled, nameless, rest):
        found = _inputs(candidates, survey.first)
        if found.keys() == inputs.keys():
            found = {c: _fitted(field, inputs[c], features, survey) for c, field in found.items()}
            if all(_can_give(field, inputs[column]) for column, field in found.items()):
                return found
    takes = {name: list(column.declared_shape) for name, column in inputs.items()}
    raise TpufitError(
        "input-mismatch",
        f"Most records have {_list(features):.400}; the model takes {takes}.",
        "Pass records with the features that the model was trained on.",
    )


def _is_row(inputs: Mapping[str, Column], features: Mapping[str, _Seen]) -> bool:
    """Whether a feature called x is only one of the scalars that lie side by side in the input."""
    return "x" in inputs and features["x"].is_scalar and math.prod(inputs["x"].shape) > 1


def _is_named_as_label(name: str) -> bool:
    words = _words(name)
    return words[0] in _LABEL_WORDS if words[1:] in ([], ["ids"]) else words[-1] in _ENDS_A_LABEL


def _fitted(
    field: Field, column: Column, features: Mapping[str, _Seen], survey: RecordSurvey
) -> Field:
    """Bytes and flat lists do not say their type and shape, which the model knows."""
    if field.encoding in ("image", "tensor"):
        return field
    if field.encoding == "raw" and (whole := _raw_field(field.features[0], features, survey.first)):
        field = whole if column.dtype == "uint8" else field
    if (sides := f"{field.features[0]}/shape") in features:
        encoding: _Coding = "raw" if field.encoding == "raw" else "numbers"
        return Field(field.features, encoding, column.dtype, column.shape, (sides,))
    if field.shape_features and column.dtype == "uint8":
        return field
    is_list = len(field.features) == 1 and field.encoding != "raw" and len(column.shape) == 1
    # Token ids that vary in length were padded to the longest of the training data.
    is_short = is_list and field.dtype != "float32" and len(field.shape) == 1
    if is_list and (field.encoding == "padded" or (is_short and field.shape < column.shape)):
        return dataclasses.replace(field, encoding="padded", shape=column.shape)
    if field.encoding == "raw" or math.prod(field.shape) == math.prod(column.shape):
        dtype = column.dtype if field.encoding == "raw" else field.dtype
        return Field(field.features, field.encoding, dtype, column.shape)
    return field


def _can_give(field: Field, column: Column) -> bool:
    sizes = zip(field.shape, column.shape, strict=False)
    is_alike = column.bucketed or all(-1 in pair or pair[0] == pair[1] for pair in sizes)
    return len(field.shape) == len(column.shape) and is_alike


def _as_text(content: bytes) -> str:
    return content.decode(errors="backslashreplace")


def _shape(field: Field, record: Record) -> tuple[int, ...]:
    if not field.shape_features:
        return field.shape
    parts = [record[name] for name in field.shape_features]
    sizes = [size for part in parts if isinstance(part, np.ndarray) for size in part.tolist()]
    if len(sizes) != len(field.shape) or not all(type(s) is int and s > 0 for s in sizes):
        raise ValueError(f"has the shape {sizes[:10]}, not one like {list(field.shape)}")
    return tuple(sizes)


def _numbers(field: Field, values: Sequence[Value], shape: tuple[int, ...]) -> np.ndarray:
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if len(arrays) < len(values):
        raise ValueError("holds bytes, but numbers in the other records")
    if len(arrays) > 1 and any(len(array) != 1 for array in arrays):
        raise ValueError(f"have {[len(array) for array in arrays]} values, not one each")
    array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    count = math.prod(shape)
    if field.encoding == "padded" and len(array) < count:
        array = np.concatenate([array, np.zeros(count - len(array), array.dtype)])
    if len(array) != count:
        raise ValueError(f"has {len(array):,} values, but {count:,} in the other records")
    try:
        return convert("it", array, field.dtype).reshape(shape)
    except TpufitError:
        raise ValueError(f"has a value that {field.dtype} cannot hold") from None


def _tensor(field: Field, content: bytes) -> np.ndarray:
    array = parse_tensor(content)
    if array is None or (array.dtype.name, array.ndim) != (field.dtype, len(field.shape)):
        raise ValueError(f"is not a serialised {field.dtype} tensor of rank {len(field.shape)}")
    return array


def _list(features: Mapping[str, _Seen]) -> str:
    return ", ".join(f"{name} ({seen.kind})" for name, seen in features.items()) or "no features"


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower()) or [""]


def _named(features: Mapping[str, _Seen], names: Sequence[str]) -> str | None:
    by_spelling = {
        "".join(_words(name)): name
        for name, seen in features.items()
        if seen.kind == "text" or (seen.kind == "int" and seen.is_scalar)
    }
    return next((by_spelling[name] for name in names if name in by_spelling), None)


def _choose_label(features: Mapping[str, _Seen], given: str | None) -> str | None:
    if given is not None:
        if given not in features:
            raise TpufitError(
                "bad-argument",
                f"The label is to be {given!r}, but most records have {_list(features)}.",
                "Name one of those.",
            )
        return given
    if len(features) < 2:
        return None
    for word in _LABEL_WORDS:
        exact = [name for name in features if _words(name) == [word]]
        ending = [n for n in features if _words(n)[-1] == word or _words(n) == [word, "ids"]]
        # A coordinate, such as offset_y, is not a label.
        if len(found := exact or (ending if word != "y" else [])) == 1:
            return found[0]
        if found:
            raise TpufitError(
                "ambiguous-labels",
                f"The label could be any of {found}.",
                f"Name it with {option('label_column')}.",
            )
    # A table of measurements with one whole number or name beside them.
    others = [name for name, seen in features.items() if seen.kind != "float"]
    if len(others) == 1 and _named(features, _ID_NAMES) is None:
        seen = features[others[0]]
        if seen.kind == "text" or seen.task == "classes":
            return others[0]
    return None


def _target(name: str, seen: _Seen) -> tuple[Field, tuple[str, ...] | None, str | None]:
    if seen.kind == "text" and 0 < len(seen.names) <= MOST_CLASSES:
        return Field((name,), "class_name", "int32", ()), tuple(sorted(seen.names)), "classes"
    if seen.task == "classes":
        return _number_field(name, seen), tuple(map(str, range(seen.highest + 1))), "classes"
    if seen.task == "regression":
        return Field((name,), "numbers", "float32", seen.size), None, "regression"
    if seen.kind in ("int", "float"):
        return _number_field(name, seen), None, None
    if seen.kind == "tensor":
        return _tensor_field(name, seen), None, None
    raise TpufitError(
        "bad-argument",
        f"The label {name!r} holds {seen.kind} values.",
        f"Name a feature of numbers or class names with {option('label_column')}.",
    )


def _inputs(features: Mapping[str, _Seen], first: Record) -> dict[str, Field]:
    """Images and arrays, or else lists, or else scalars. Those left may be targets in disguise."""
    found = {}
    for name, seen in features.items():
        if seen.kind == "image":
            found[name] = Field((name,), "image", "uint8", (-1, -1, 3))
        elif seen.kind == "tensor":
            found[name] = _tensor_field(name, seen)
        elif seen.kind == "bytes" and (raw := _raw_field(name, features, first)):
            found[name] = raw
    if not found:
        numbers = {n: s for n, s in features.items() if s.kind in ("int", "float")}
        vectors = {name: seen for name, seen in numbers.items() if not seen.is_scalar}
        if len(numbers) > 1 and not vectors:
            return {"x": Field(tuple(numbers), "numbers", "float32", (len(numbers),))}
        found = {name: _number_field(name, seen) for name, seen in (vectors or numbers).items()}
    if len(found) == 1:
        return {"x": next(iter(found.values()))}
    return {f"x/{quote(name, safe=' ')}": field for name, field in found.items()}


def _number_field(name: str, seen: _Seen) -> Field:
    fits = _INT32.min <= seen.lowest and seen.highest <= _INT32.max
    dtype = "float32" if "float" in seen.kinds else "int32" if fits else "int64"
    lengths = {size[0] for size in seen.sizes if len(size) == 1}
    # An empty scalar is a missing value, which a zero must not stand in for.
    if seen.is_scalar and lengths <= {0, 1}:
        return Field((name,), "numbers", dtype, ())
    longest = min(max(1, *lengths), MOST_RECORD_BYTES // 8)
    return Field((name,), "padded" if len(lengths) > 1 else "numbers", dtype, (longest,))


def _tensor_field(name: str, seen: _Seen) -> Field:
    shapes = [shape for shape in seen.sizes if len(shape) == len(seen.size)]
    shape = tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in zip(*shapes, strict=True))
    return Field((name,), "tensor", seen.tensor_dtype, shape)


def _raw_field(name: str, features: Mapping[str, _Seen], first: Record) -> Field | None:
    """Bytes say nothing of their type, so only uint8 is assumed, and only where the count fits."""
    sides = [
        next((n for n, s in features.items() if _words(n)[-1] in words and s.kind == "int"), "")
        for words in _SIDE_WORDS
    ]
    sides = [side for side in sides if len(first.get(side, ())) == 1]
    seen, content = features[name], first.get(name)
    if len(sides) >= 2 and isinstance(content, list) and content:
        shape = tuple(int(v[0]) for side in sides if isinstance(v := first[side], np.ndarray))
        if len(shape) == len(sides) and math.prod(shape) == len(content[0]):
            is_fixed = len(seen.sizes) == 1
            return Field(
                (name,), "raw", "uint8", shape if is_fixed else (-1,) * len(shape), (*sides,)
            )
    return Field((name,), "raw", "uint8", seen.size) if len(seen.sizes) == 1 else None


def _spec(
    fields: Mapping[str, Field],
    size: Sequence[int] | None,
    task: str | None,
    label: str | None,
    id_feature: str | None,
) -> FeatureSpec | None:
    """With one image as the input, `predict` can read image files as these were read."""
    if "x" not in fields or fields["x"].encoding != "image":
        return None
    return image_spec(size) | {
        "task": task,
        "targets": [label] if task else [],
        "id_column": id_feature,
    }
