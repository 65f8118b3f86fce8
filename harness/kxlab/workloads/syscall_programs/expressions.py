"""Compiles the argument expressions of the descriptions into samplers, for one ABI."""

import ast
from collections.abc import Mapping

from msgspec.structs import replace

from kxlab.workloads.syscall_programs import numbers
from kxlab.workloads.syscall_programs.abi import WORD_SIZE, Abi
from kxlab.workloads.syscall_programs.descriptions import Descriptions, parse_statements
from kxlab.workloads.syscall_programs.draft import Draft
from kxlab.workloads.syscall_programs.memory import MAX_BUFFER_SIZE
from kxlab.workloads.syscall_programs.numbers import Sampler
from kxlab.workloads.syscall_programs.program import (
    Aggregate,
    Bytes,
    Length,
    Member,
    Normalizer,
    Number,
    Output,
    Pattern,
    Pointer,
    Reference,
    Value,
    get_size,
)

NORMALIZERS = {normalizer.name.lower(): normalizer for normalizer in Normalizer}
_DIRECTIONS = {"ptr": (True, False), "out": (False, True), "inout": (True, True)}
_INTEGER_SIZES = {"u8": 1, "u16": 2, "u32": 4, "u64": 8}
_NETWORK_ORDER_SIZES = {"be16": 2, "be32": 4}
_ZERO = Number(0)


class UnavailableError(Exception):
    """The ABI lacks a constant or a system call."""


def get_resource_kind(name: str) -> str:
    """`file2` is a second variable of the kind `file`."""
    return name.rstrip("0123456789")


def parse_expression(text: str) -> ast.expr:
    [statement] = parse_statements(text)
    assert isinstance(statement, ast.Expr)
    return statement.value


class ExpressionCompiler:
    def __init__(self, descriptions: Descriptions, abi: Abi) -> None:
        self._descriptions, self._abi = descriptions, abi
        self._integer_sizes = _INTEGER_SIZES | {"ulong": abi.values[WORD_SIZE]}
        self._named_samplers: dict[tuple[str, bool], Sampler] = {}

    def compile_expression(self, node: ast.expr, is_exact: bool = False) -> Sampler:
        """With `is_exact`, the sampler gives only the values that `node` lists."""
        if constant := self._evaluate_constant(node):
            return lambda _: constant
        match node:
            case ast.List():
                return self._compile_choice(node.elts, is_exact)
            case ast.Name():
                return self._compile_name(node.id, is_exact)
            case ast.BinOp():
                left = self.compile_expression(node.left, is_exact)
                right = self.compile_expression(node.right, is_exact)
                operation = type(node.op)
                return lambda draft: numbers.combine_values(operation, left(draft), right(draft))
            case ast.Call(func=ast.Name(id=name)) if name in self._descriptions.structs:
                overrides = {str(keyword.arg): keyword.value for keyword in node.keywords}
                return self._compile_struct(name, overrides, is_exact)
            case ast.Call(func=ast.Name(id=name)):
                return self._compile_function(name, node.args, is_exact)
        raise ValueError(f"unsupported expression {ast.unparse(node)}")

    def _evaluate_constant(self, node: ast.expr) -> Value | None:
        match node:
            case ast.Constant(value=int(value)):
                return Number(value)
            case ast.Name(id=name) if name[0].isupper():
                if name not in self._abi.values:
                    raise UnavailableError(name)
                return Number(self._abi.values[name], name)
            case ast.UnaryOp(op=ast.USub()):
                return Number(-self._evaluate_integer(node.operand))
            case ast.Call(func=ast.Name(id="sizeof"), args=[ast.Name(id=name)]):
                return Number(self._integer_sizes.get(name) or self._abi.get_struct_size(name))
        text = _evaluate_text(node)
        if text is not None:
            return Pointer(Bytes(text if isinstance(text, bytes) else text.encode() + b"\0"))
        if isinstance(node, ast.BinOp):
            left, right = self._evaluate_constant(node.left), self._evaluate_constant(node.right)
            return left and right and numbers.combine_values(type(node.op), left, right)
        return None

    def _evaluate_integer(self, node: ast.expr) -> int:
        if not isinstance(constant := self._evaluate_constant(node), Number):
            raise ValueError(f"{ast.unparse(node)} is not a constant integer")
        return constant.value

    def _select_available(self, nodes: list[ast.expr], is_exact: bool) -> dict[ast.expr, Sampler]:
        samplers = {}
        for node in nodes:
            try:
                samplers[node] = self.compile_expression(node, is_exact)
            except UnavailableError:
                continue
        if not samplers:
            raise UnavailableError(ast.unparse(nodes[0]))
        return samplers

    def _compile_choice(self, nodes: list[ast.expr], is_exact: bool) -> Sampler:
        available = self._select_available(nodes, is_exact)
        samplers = list(available.values())

        def sample_choice(draft: Draft) -> Value:
            return draft.random.choice(samplers)(draft)

        constants = [x for x in map(self._evaluate_constant, available) if isinstance(x, Number)]
        if is_exact or len(constants) < len(samplers):
            return sample_choice
        has_commands = any(constant.label for constant in constants)
        return numbers.add_deviations(sample_choice, constants if has_commands else ())

    def _compile_name(self, name: str, is_exact: bool) -> Sampler:
        descriptions = self._descriptions
        if name in ("size", "count"):
            return _create_length_sampler(name == "count", is_exact)
        if name in NORMALIZERS:
            output = Output(_ZERO, NORMALIZERS[name])
            return lambda _: output
        if name in descriptions.structs:
            return self._compile_struct(name, {}, is_exact)
        if name in descriptions.types:
            if (name, is_exact) not in self._named_samplers:
                node = parse_expression(descriptions.types[name])
                self._named_samplers[name, is_exact] = self.compile_expression(node, is_exact)
            return self._named_samplers[name, is_exact]
        kind = get_resource_kind(name)
        if kind in descriptions.types:
            return _create_bound_sampler(name, self._compile_name(kind, is_exact))
        if kind not in descriptions.resources:
            raise ValueError(f"{name} is not a type, a struct or a resource")
        return _create_bound_sampler(name, lambda draft: draft.choose_resource(draft, kind))

    def _compile_struct(
        self, name: str, overrides: Mapping[str, ast.expr], is_exact: bool
    ) -> Sampler:
        fields = {k: parse_expression(v) for k, v in self._descriptions.structs[name].items()}
        members = [
            (field, *self._abi.get_field_layout(name, field), self.compile_expression(x, is_exact))
            for field, x in (fields | dict(overrides)).items()
        ]
        struct_size = self._abi.get_struct_size(name)

        def sample_struct(draft: Draft) -> Value:
            return Aggregate(
                struct_size,
                tuple(Member(field, offset, size, f(draft)) for field, offset, size, f in members),
            )

        return sample_struct

    def _compile_function(self, name: str, nodes: list[ast.expr], is_exact: bool) -> Sampler:
        match name, nodes:
            case "exact", [node]:
                return self.compile_expression(node, True)
            case "flags", _:
                flags = map(self._evaluate_constant, self._select_available(nodes, True))
                sampler = numbers.create_flags_sampler([x for x in flags if isinstance(x, Number)])
                return _disable_deviations(sampler) if is_exact else sampler
            case "between", [low, high]:
                bounds = self._evaluate_integer(low), self._evaluate_integer(high)
                sampler = numbers.create_range_sampler(*bounds)
                return sampler if is_exact else numbers.add_deviations(sampler)
            case "new", [ast.Name(id=variable_name)]:
                return self._compile_new_resource(variable_name)
            case "array", [element, count]:
                samplers = (
                    self.compile_expression(element, is_exact),
                    self.compile_expression(count, True),
                )
                return lambda draft: _concatenate_values(
                    [samplers[0](draft) for _ in range(_sample_size(samplers[1], draft))]
                )
            case "concat", _:
                parts = [self.compile_expression(node, is_exact) for node in nodes]
                return lambda draft: _concatenate_values([part(draft) for part in parts])
            case _, [node]:
                return self._compile_wrapper(
                    name, self.compile_expression(node, is_exact), is_exact
                )
        raise ValueError(f"unknown function {name} with {len(nodes)} arguments")

    def _compile_wrapper(self, name: str, inner: Sampler, is_exact: bool) -> Sampler:
        """A function of one sampled value."""
        if name in NORMALIZERS:
            return lambda draft: Output(inner(draft), NORMALIZERS[name])
        if name in self._integer_sizes:
            size = self._integer_sizes[name]
            return lambda draft: Aggregate(size, (Member("", 0, size, inner(draft)),))
        if name in _NETWORK_ORDER_SIZES:
            size = _NETWORK_ORDER_SIZES[name]
            return lambda draft: self._convert_to_network_order(inner(draft), size)
        if name == "inline":
            return lambda draft: _get_target(inner(draft))
        if name == "data":
            return _create_pointer_sampler(_create_pattern_sampler(inner), "ptr", is_exact)
        if name == "buffer":
            return _create_pointer_sampler(_create_pattern_sampler(inner), "out", is_exact)
        if name in _DIRECTIONS:
            return _create_pointer_sampler(inner, name, is_exact)
        raise ValueError(f"unknown function {name}")

    def _convert_to_network_order(self, number: Value, size: int) -> Value:
        assert isinstance(number, Number)
        data = (number.value % 256**size).to_bytes(size)
        return Number(int.from_bytes(data, self._abi.byte_order))

    def _compile_new_resource(self, name: str) -> Sampler:
        kind = get_resource_kind(name)
        normalizer = NORMALIZERS[self._descriptions.resources[kind].normalizer]

        def sample_new_resource(draft: Draft) -> Value:
            variable = draft.allocate_variable(kind)
            draft.bindings[name] = Reference(variable)
            return Output(_ZERO, normalizer, variable)

        return sample_new_resource


def _evaluate_text(node: ast.expr) -> str | bytes | None:
    match node:
        case ast.Constant(value=str(text) | bytes(text)):
            return text
        case ast.BinOp(op=ast.Mult(), right=ast.Constant(value=int(count))):
            repeated = _evaluate_text(node.left)
            return repeated and repeated * count
        case ast.BinOp(op=ast.Add()):
            left, right = _evaluate_text(node.left), _evaluate_text(node.right)
            if isinstance(left, str) and isinstance(right, str):
                return left + right
    return None


def _get_target(value: Value) -> Value:
    return value.target if isinstance(value, Pointer) else value


def _sample_size(sampler: Sampler, draft: Draft) -> int:
    size = sampler(draft)
    assert isinstance(size, Number)
    return size.value if 0 <= size.value <= MAX_BUFFER_SIZE else 0


def _concatenate_values(values: list[Value]) -> Aggregate:
    members, offset = [], 0
    for index, value in enumerate(map(_get_target, values)):
        members.append(Member(f"[{index}]", offset, get_size(value), value))
        offset += get_size(value)
    return Aggregate(offset, tuple(members))


def _disable_deviations(sampler: Sampler) -> Sampler:
    def sample_exactly(draft: Draft) -> Value:
        was_exact, draft.is_exact = draft.is_exact, True
        value = sampler(draft)
        draft.is_exact = was_exact
        return value

    return sample_exactly


def _create_bound_sampler(name: str, sampler: Sampler) -> Sampler:
    """Gives `name` one value throughout a snippet."""

    def sample_once(draft: Draft) -> Value:
        if name not in draft.bindings:
            value = sampler(draft)
            draft.bindings[name] = value
        return draft.bindings[name]

    return sample_once


def _create_length_sampler(in_elements: bool, is_exact: bool) -> Sampler:
    def sample_length(draft: Draft) -> Value:
        if is_exact or not draft.should_deviate(0.04):
            return Length(in_elements)
        return draft.random.choice(
            (Length(in_elements, -1), Length(in_elements, 1), _ZERO, Number(-1))
        )

    return sample_length


def _create_pattern_sampler(size: Sampler) -> Sampler:
    return lambda draft: Pattern(_sample_size(size, draft), draft.random.randrange(256))


def _create_pointer_sampler(target_sampler: Sampler, direction: str, is_exact: bool) -> Sampler:
    def sample_pointer(draft: Draft) -> Value:
        target = _get_target(target_sampler(draft))
        pointer, size = Pointer(target, *_DIRECTIONS[direction]), get_size(target)
        if is_exact or not draft.should_deviate(0.1 if size > 4096 else 0.025):
            return pointer
        accessible_sizes = (
            0,
            size // 2,
            max(size - 1, 0),
            size,
            min(size, 4096),
            size // 8192 * 4096,
        )
        return replace(pointer, accessible_size=draft.random.choice(accessible_sizes))

    return sample_pointer
