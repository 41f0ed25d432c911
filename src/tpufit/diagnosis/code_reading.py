"""What a notebook's calls into Keras, TensorFlow and JAX would do: build, distribute, train."""

import ast
import dataclasses
import re
from typing import NamedTuple

from tpufit.diagnosis.code_values import (
    GATHERING_LAYERS,
    GENERATOR_CALLS,
    Batching,
    Build,
    Function,
    Value,
    combine,
    creates_model,
    last_name,
)
from tpufit.diagnosis.code_walk import Walk
from tpufit.diagnosis.notebook_cells import Code, Place

_STRATEGY = re.compile(r"(?:TPU|Mirrored)Strategy$|^(?:Data|Model)Parallel$|^set_distribution$")
_TPU_CALLS = frozenset(
    [
        "TPUClusterResolver",
        "TPUStrategy",
        "TPUEstimator",
        "initialize_tpu_system",
        "keras_to_tpu_model",
        "xla_device",
        "setup_tpu",
    ]
)
_TPU_BY_NAME = frozenset(["devices", "local_devices", "device_count", "list_devices", "setup"])
_TRAINING_CALLS = frozenset(["fit", "fit_generator", "train_on_batch"])
_BATCH_CALLS = frozenset(["batch", "padded_batch"])
# What these give is data, whatever model or generator it came from.
_PLAIN_RESULTS = frozenset(
    [
        "predict",
        "predict_generator",
        "evaluate",
        "get_weights",
        "next",
        "len",
        "list",
        "array",
        "concatenate",
        "stack",
        "numpy",
        "get_config",
        "to_json",
        "from_tensor_slices",
    ]
)


class Training(NamedTuple):
    """A call that trains `model` on `data`, and whether a strategy existed by then."""

    place: Place
    node: ast.Call
    model: Value
    data: Value
    follows_strategy: bool
    is_stock: bool = True


class Reading(Walk):
    """The models, strategies and training calls of `code`."""

    def __init__(self, code: Code) -> None:
        super().__init__(code.setting.devices if code.setting else 8)
        self.strategies: list[tuple[str, Place]] = []
        self.tpu_requests: list[tuple[str, Place]] = []
        self.trainings: list[Training] = []
        self._is_distributed = False
        self._calls_by_place: dict[tuple[Place, ast.AST], ast.Call] = {}
        top_level = self.names
        for cell in code.cells:
            self.cell = cell.number
            try:
                self.run(cell.tree.body)
            except RecursionError:  # An expression of thousands of terms; the next cell is intact.
                self.names, self.stack, self.open_scopes = top_level, [], 0

    def call(self, node: ast.Call) -> Value:
        owner = self.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        callee = self.attribute(owner, last_name(node.func)) if owner else self.value(node.func)
        arguments = [self.value(argument) for argument in node.args]
        named = {keyword.arg or "**": self.value(keyword.value) for keyword in node.keywords}
        place = self.place(node)
        if callee.function is None:
            return self._library_call(node, callee, arguments, named)
        if isinstance(callee.function.node, ast.ClassDef):
            return self._instance(callee, place, arguments, named)
        if owner and owner.function is None and owner.fields and _takes_self(callee.function):
            arguments.insert(0, owner)
        self._calls_by_place[place, callee.function.node] = node
        return self._user_call(callee.function, place, arguments, named)

    def _user_call(
        self, function: Function, place: Place, arguments: list[Value], named: dict[str, Value]
    ) -> Value:
        decorators = getattr(function.node, "decorator_list", [])
        scopes = sum(last_name(getattr(d, "func", d)) == "scope" for d in decorators)
        self.open_scopes += scopes
        result, local = self.enter(function, place, arguments, named)
        self.open_scopes -= scopes
        if _yields(function.node):
            is_scope = any(last_name(node) == "scope" for node in ast.walk(function.node))
            size = local.maps[0].get("batch_size")
            batching = Batching(size.constant, place) if size else None
            return Value(generators=(place,), batching=batching, is_scope=is_scope)
        return result

    def _instance(
        self, class_: Value, place: Place, arguments: list[Value], named: dict[str, Value]
    ) -> Value:
        bases = self._base_names(class_)
        instance, size = Value(fields=class_.fields), named.get("batch_size")
        start = class_.fields.get("__init__")
        if start and start.function and isinstance(start.function.node, ast.FunctionDef):
            _, local = self.enter(start.function, place, [instance, *arguments], named)
            instance, size = local.get("self", instance), local.maps[0].get("batch_size")
        else:
            instance = Value(fields={**class_.fields, **named})
        instance = combine(instance.fields.values(), fields=instance.fields, is_scope=False)
        if bases & {"Sequence", "PyDataset"}:
            batching = Batching(size.constant, place) if size else None
            return dataclasses.replace(instance, generators=(place,), batching=batching)
        if bases & {"Model", "Sequential"}:
            return dataclasses.replace(instance, builds=(*instance.builds, self._build(place)))
        return instance

    def _base_names(self, class_: Value, depth: int = 0) -> set[str]:
        names = set()
        for base in getattr(class_.function and class_.function.node, "bases", []):
            value = self.value(base)
            if value.function and depth < 8:
                names |= self._base_names(value, depth + 1)
            elif not value.path.startswith(("torch", "nn.", "collections", "typing")):
                names.add(value.path.rpartition(".")[2])
        return names

    def _build(self, place: Place) -> Build:
        builder, entry = self.stack[-1] if self.stack else (None, place)
        name = None
        if builder and (call := self._calls_by_place.get((entry, builder.node))):
            # A builder that takes arguments would be handed tpufit's context instead.
            takes_arguments = any(isinstance(node, ast.arg) for node in ast.walk(builder.node))
            name = f"lambda: {ast.unparse(call)}" if takes_arguments else ast.unparse(call.func)
        self.builds.append(Build(place, entry, name, self._is_distributed or self.open_scopes > 0))
        return self.builds[-1]

    def _library_call(
        self, node: ast.Call, callee: Value, arguments: list[Value], named: dict[str, Value]
    ) -> Value:
        name, place = callee.path.rpartition(".")[2], self.place(node)
        given = [*arguments, *named.values()]
        self._note_hardware(name, place, callee, given)
        # A function that is handed to a library is called by it, as `map` and `app.run` do.
        built_before = len(self.builds)
        for position, value in enumerate(given):
            if value.function and not isinstance(value.function.node, ast.ClassDef):
                given[position] = self._user_call(value.function, place, [], {"**": Value()})
        if "distribution_strategy" in named or name == "partial":
            for build in self.builds[built_before:]:
                build.is_excused = True
        result = combine([callee, *given], is_scope=False)
        size = arguments[0] if name in _BATCH_CALLS and arguments else None
        size = arguments[2] if name == "fit" and len(arguments) > 2 else size
        if size := size or named.get("batch_size") or named.get("train_batch_size"):
            result = dataclasses.replace(result, batching=Batching(size.constant, place))
        if self._note_training(node, name, callee, result, given) or name in _PLAIN_RESULTS:
            return Value()
        if creates_model(callee.path, node):
            parts = () if name == "clone_model" else result.builds
            return Value(builds=(*parts, self._build(place)), augmenters=result.augmenters)
        if name == "add" and isinstance(node.func, ast.Attribute):
            self.assign(node.func.value, result)
        is_tpu_device = name == "device" and any("TPU" in str(v.constant) for v in arguments)
        return dataclasses.replace(
            result,
            constant=self.devices if name == "device_count" else result.constant,
            fields=named if name in ("dict", "SimpleNamespace", "Namespace") else {},
            function=arguments[0].function if name == "partial" and arguments else None,
            generators=(place,) if name in GENERATOR_CALLS else result.generators,
            augmenters=result.augmenters + (place,) * (name in GATHERING_LAYERS),
            is_scope=name == "scope" or is_tpu_device,
        )

    def _note_hardware(self, name: str, place: Place, callee: Value, given: list[Value]) -> None:
        names_tpu = any(str(value.constant).lower() == "tpu" for value in given)
        if name in _TPU_CALLS or (name in _TPU_BY_NAME and names_tpu):
            self.tpu_requests.append((name, place))
        if _STRATEGY.search(name) and not callee.path.startswith(("torch", "nn.")):
            self.strategies.append((name, place))
        enters_for_good = name == "enter_context" and any(value.is_scope for value in given)
        if enters_for_good or name in (
            "set_distribution",
            "experimental_set_strategy",
            "__enter__",
        ):
            self._is_distributed = True

    def _note_training(
        self, node: ast.Call, name: str, model: Value, result: Value, given: list[Value]
    ) -> bool:
        place, follows = self.place(node), bool(self.strategies)
        data = combine(given, batching=result.batching)
        if node.args and isinstance(node.args[0], ast.GeneratorExp):
            data = dataclasses.replace(data, generators=(place,))
        if model.path == "tpufit.Job":
            self.trainings.append(Training(place, node, data, Value(), follows, is_stock=False))
        elif name in ("experimental_distribute_dataset", "TPUEstimator"):
            self.trainings.append(Training(place, node, Value(), data, follows))
        elif name in _TRAINING_CALLS and not model.path.startswith("tpufit"):
            # scikit-learn and ImageDataGenerator have a `fit` too.
            if model.builds or any(k.arg in ("epochs", "steps_per_epoch") for k in node.keywords):
                self.trainings.append(Training(place, node, model, data, follows))
            return True
        return False


def _takes_self(function: Function) -> bool:
    arguments = getattr(function.node, "args", None)
    return bool(arguments and arguments.args and arguments.args[0].arg == "self")


def _yields(node: ast.AST) -> bool:
    """Whether this function's own body, not one nested in it, has a `yield`."""
    return any(
        isinstance(child, ast.Yield | ast.YieldFrom)
        or (not isinstance(child, ast.FunctionDef | ast.Lambda) and _yields(child))
        for child in ast.iter_child_nodes(node)
    )
