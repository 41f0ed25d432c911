"""What can be known of a value in code that is never run, and what library calls give."""

import ast
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tpufit.diagnosis.notebook_cells import Place

UNKNOWN: Any = object()

_MODEL_CALL = re.compile(
    r"(?:^|keras.*\.|^models\.)(?:Sequential|Model|load_model|clone_model|model_from_json)$"
    r"|(?:applications|efficientnet|efn|segmentation_models|vit_keras)\b.*\.(?:[A-Z]\w+|vit_\w+)$"
    r"|\bTF\w+\.from_pretrained$"
    r"|(?<!Tokenizer)(?<!Preprocessor)(?<!Converter)\.from_preset$"
)
GENERATOR_CALLS = frozenset(
    [
        "from_generator",
        "flow",
        "flow_from_directory",
        "flow_from_dataframe",
        "py_function",
        "numpy_function",
        "py_func",
    ]
)
GATHERING_LAYERS = frozenset(
    [
        "RandomRotation",
        "RandomZoom",
        "RandomTranslation",
        "RandomShear",
        "RandomPerspective",
        "RandomElasticTransform",
        "RandAugment",
        "AugMix",
    ]
)
_WEIGHTLESS_LAYER = re.compile(r"Rand\w+|Rescaling|Resizing|CenterCrop|Input(?:Layer)?|AugMix")


@dataclasses.dataclass(eq=False)
class Build:
    """One creation of a model: where, through which call in top-level code, and in a scope?"""

    place: Place
    entry: Place
    builder: str | None
    is_scoped: bool
    is_excused: bool = False


class Batching(NamedTuple):
    size: Any
    place: Place


class Function(NamedTuple):
    """A function or class of the user's, with the names that it can see."""

    node: ast.FunctionDef | ast.Lambda | ast.ClassDef
    cell: int | None
    names: Any


@dataclasses.dataclass(frozen=True)
class Value:
    """What an expression is, and what went into it.

    Attributes:
        path: The dotted name of a library object, with aliases resolved.
        fields: The known attributes, items or elements.
    """

    constant: Any = UNKNOWN
    path: str = ""
    function: Function | None = None
    fields: Mapping[Any, "Value"] = dataclasses.field(default_factory=dict)
    builds: tuple[Build, ...] = ()
    generators: tuple[Place, ...] = ()
    augmenters: tuple[Place, ...] = ()
    batching: Batching | None = None
    is_scope: bool = False


def combine(values: Iterable[Value], **changes: Any) -> Value:
    """A value made from `values`: it carries all that went into any of them."""
    values = list(values)

    def gathered(name: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(item for value in values for item in getattr(value, name)))

    combined = Value(
        builds=gathered("builds"),
        generators=gathered("generators"),
        augmenters=gathered("augmenters"),
        batching=next((value.batching for value in values if value.batching), None),
        is_scope=any(value.is_scope for value in values),
    )
    return dataclasses.replace(combined, **changes)


def element_of(iterable: Value) -> Value:
    """What a loop gets. A generator's items are plain data, unlike those of a list of them."""
    return combine([iterable], generators=iterable.generators if iterable.fields else ())


def either(first: Value, second: Value) -> Value:
    """The value after two branches. A number is known only if both agree."""
    if first is second:
        return first
    sizes = [value.batching and value.batching.size for value in (first, second)]
    return combine(
        [first, second],
        constant=first.constant if first.constant == second.constant else UNKNOWN,
        path=first.path or second.path,
        function=first.function or second.function,
        fields={
            key: either(value, second.fields[key])
            for key, value in first.fields.items()
            if key in second.fields
        },
        batching=first.batching if sizes[0] == sizes[1] else None,
    )


def creates_model(path: str, call: ast.Call) -> bool:
    if any(keyword.arg == "include_top" for keyword in call.keywords):
        return True  # A Keras application, perhaps picked from a list.
    if not _MODEL_CALL.search(path) or path.startswith(("torch", "nn.", "flax", "tpufit")):
        return False
    listed = call.args[0] if call.args else None
    if isinstance(listed, ast.List | ast.Tuple) and listed.elts and path.endswith("Sequential"):
        # A chain of preprocessing layers has no weights to misplace.
        return not all(
            isinstance(layer, ast.Call) and _WEIGHTLESS_LAYER.fullmatch(last_name(layer.func))
            for layer in listed.elts
        )
    return True


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def calculate(operator: ast.AST, left: Any, right: Any) -> Any:
    if UNKNOWN in (left, right):
        return UNKNOWN
    if isinstance(operator, ast.Eq | ast.Is | ast.NotEq | ast.IsNot):
        return (left == right) == isinstance(operator, ast.Eq | ast.Is)
    if type(left) is not int or type(right) is not int or max(abs(left), abs(right)) > 1 << 32:
        return UNKNOWN
    results: dict[type, int] = {ast.Add: left + right, ast.Sub: left - right}
    results[ast.Mult] = left * right
    if right:
        results[ast.FloorDiv] = left // right
    return results.get(type(operator), UNKNOWN)
