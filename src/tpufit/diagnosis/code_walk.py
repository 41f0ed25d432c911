"""Follow code in the order that it would run, tracking values through names and functions."""

import ast
import dataclasses
from collections import ChainMap
from collections.abc import Callable, Sequence

from tpufit.diagnosis.code_values import (
    UNKNOWN,
    Build,
    Function,
    Value,
    calculate,
    combine,
    either,
    element_of,
)
from tpufit.diagnosis.notebook_cells import Place

Names = ChainMap[str, Value]

_DEEPEST_CALL = 12
# Helpers that call each other can multiply the paths through a script without limit.
_MOST_CALLS = 20_000


class Walk:
    """The Python half of the reading: names, branches and calls. A subclass knows the libraries."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.builds: list[Build] = []
        self.names: Names = ChainMap()
        self.cell: int | None = None
        self.open_scopes = 0
        self.stack: list[tuple[Function, Place]] = []
        self._returned: list[Value] = []
        self._calls = 0

    def call(self, node: ast.Call) -> Value:
        raise NotImplementedError

    def place(self, node: ast.expr | ast.stmt) -> Place:
        return Place(self.cell, node.lineno)

    def run(self, statements: Sequence[ast.AST]) -> None:
        for statement in statements:
            self._statement(statement)
            if isinstance(statement, ast.Return | ast.Raise):
                return

    def _statement(self, node: ast.AST) -> None:
        match node:
            case ast.Import():
                for alias in node.names:
                    root = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.names[alias.asname or root] = Value(path=root)
            case ast.ImportFrom():
                for alias in node.names:
                    path = f"{node.module}.{alias.name}"
                    self.names[alias.asname or alias.name] = Value(path=path)
            case ast.FunctionDef():
                self.names[node.name] = Value(function=Function(node, self.cell, self.names))
            case ast.ClassDef():
                outer, self.names = self.names, self.names.new_child()
                self.run(node.body)
                fields, self.names = dict(self.names.maps[0]), outer
                outer[node.name] = Value(function=Function(node, self.cell, outer), fields=fields)
            case ast.Assign():
                value = self.value(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self.assign(node.target, self.value(given))
            case ast.AugAssign():
                self.assign(node.target, self.value(ast.BinOp(node.target, node.op, node.value)))
            case ast.Return(value=ast.expr() as given):
                self._returned.append(self.value(given))
            case ast.With():
                scopes = sum(self.value(item.context_expr).is_scope for item in node.items)
                self.open_scopes += scopes
                self.run(node.body)
                self.open_scopes -= scopes
            case ast.If():
                self._choose(node)
            case ast.Try():
                handlers = [statement for handler in node.handlers for statement in handler.body]
                self._branches(
                    lambda: self.run(node.body + node.orelse), lambda: self.run(handlers)
                )
                self.run(node.finalbody)
            case ast.For():
                self.assign(node.target, element_of(self.value(node.iter)))
                self.run(node.body + node.orelse)
            case ast.expr():
                self.value(node)
            case _:
                self.run(list(ast.iter_child_nodes(node)))

    def _choose(self, node: ast.If) -> None:
        test = self.value(node.test).constant
        if test is not UNKNOWN:
            self.run(node.body if test else node.orelse)
        else:
            self._branches(lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _branches(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        own = self.names.maps[0]
        before, built_before = dict(own), len(self.builds)
        first()
        after_first, built_first = dict(own), len(self.builds)
        own.clear()
        own.update(before)
        second()
        for name, value in after_first.items():
            own[name] = either(value, own.get(name, value))
        # `if tpu: with scope: build() else: build()`: the other branch is for other hardware.
        sides = self.builds[built_before:built_first], self.builds[built_first:]
        for side, other in (sides, sides[::-1]):
            if any(build.is_scoped for build in other):
                for build in side:
                    build.is_excused = True

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.names[target.id] = value
            case ast.Tuple() | ast.List():
                for position, element in enumerate(target.elts):
                    self.assign(element, value.fields.get(position, combine([value])))
            case (
                ast.Attribute(value=ast.Name() as owner) | ast.Subscript(value=ast.Name() as owner)
            ):
                is_item = isinstance(target, ast.Subscript)
                key = self.value(target.slice).constant if is_item else target.attr  # type: ignore[union-attr]
                held = self.value(owner)
                changed = dataclasses.replace(held, fields={**held.fields, key: value})
                next((m for m in self.names.maps if owner.id in m), self.names)[owner.id] = changed

    def value(self, node: ast.AST) -> Value:
        match node:
            case ast.Constant():
                return Value(constant=node.value)
            case ast.Name():
                return self.names.get(node.id) or Value(path=node.id)
            case ast.Attribute():
                return self.attribute(self.value(node.value), node.attr)
            case ast.Subscript():
                owner = self.value(node.value)
                return owner.fields.get(self.value(node.slice).constant) or combine([owner])
            case ast.Call():
                return self.call(node)
            case ast.Lambda():
                return Value(function=Function(node, self.cell, self.names))
            case ast.Tuple() | ast.List():
                elements = [self.value(element) for element in node.elts]
                return combine(elements, fields=dict(enumerate(elements)))
            case ast.Dict():
                items = {
                    self.value(key).constant if key else UNKNOWN: self.value(item)
                    for key, item in zip(node.keys, node.values, strict=True)
                }
                return combine(items.values(), fields=items)
            case (
                ast.BinOp(left=left, op=operator, right=right)
                | ast.Compare(left=left, ops=[operator], comparators=[right])
            ):
                sides = self.value(left), self.value(right)
                return combine(sides, constant=calculate(operator, *(s.constant for s in sides)))
            case ast.comprehension():
                return element_of(self.value(node.iter))
            case ast.UnaryOp(op=ast.Not()):
                operand = self.value(node.operand).constant
                return Value(constant=operand if operand is UNKNOWN else not operand)
            case ast.IfExp():
                test = self.value(node.test).constant
                if test is not UNKNOWN:
                    return self.value(node.body if test else node.orelse)
                return either(self.value(node.body), self.value(node.orelse))
        return combine(map(self.value, ast.iter_child_nodes(node)))

    def attribute(self, owner: Value, name: str) -> Value:
        if name in owner.fields:
            return owner.fields[name]
        if name == "num_replicas_in_sync":
            return Value(constant=self.devices)
        return combine([owner], path=f"{owner.path}.{name}", is_scope=False)

    def enter(
        self, function: Function, place: Place, arguments: list[Value], named: dict[str, Value]
    ) -> tuple[Value, Names]:
        """Walk a function's body for one call; give what it returns, and its local names."""
        node = function.node
        assert not isinstance(node, ast.ClassDef)
        is_recursive = any(active.node is node for active, _ in self.stack)
        self._calls += 1
        if is_recursive or len(self.stack) >= _DEEPEST_CALL or self._calls > _MOST_CALLS:
            return Value(), ChainMap()
        outside = self.names, self.cell, self._returned
        self.names, self.cell, self._returned = function.names, function.cell, []
        self.names = local = function.names.new_child(self._bind(node.args, arguments, named))
        self.stack.append((function, place))
        if isinstance(node, ast.Lambda):
            self._returned.append(self.value(node.body))
        else:
            self.run(node.body)
        self.stack.pop()
        result = self._returned[0] if self._returned else Value()
        for other in self._returned[1:]:
            result = either(result, other)
        if any(b.is_scoped for value in self._returned for b in value.builds[-1:]):
            # A builder that returns early from its scope, and otherwise builds for other hardware.
            for value in self._returned:
                if not any(build.is_scoped for build in value.builds):
                    for build in value.builds:
                        build.is_excused = True
        self.names, self.cell, self._returned = outside
        return result, local

    def _bind(
        self, signature: ast.arguments, arguments: list[Value], named: dict[str, Value]
    ) -> dict[str, Value]:
        positional = [argument.arg for argument in signature.posonlyargs + signature.args]
        keyword_only = [argument.arg for argument in signature.kwonlyargs]
        bound = dict.fromkeys(positional + keyword_only, Value())
        # Arguments passed as `**options` may replace any default.
        if "**" not in named:
            defaults = [
                *zip(positional[::-1], signature.defaults[::-1], strict=False),
                *zip(keyword_only, signature.kw_defaults, strict=True),
            ]
            bound |= {name: self.value(default) for name, default in defaults if default}
        return bound | dict(zip(positional, arguments, strict=False)) | named
