"""Compiles the snippets of the descriptions, each a few calls that belong together."""

import ast
from dataclasses import dataclass

from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.descriptions import Descriptions, parse_statements
from kxlab.workloads.syscall_programs.draft import Draft
from kxlab.workloads.syscall_programs.expressions import (
    NORMALIZERS,
    ExpressionCompiler,
    UnavailableError,
    get_resource_kind,
)
from kxlab.workloads.syscall_programs.numbers import Sampler
from kxlab.workloads.syscall_programs.program import NO_VARIABLE, Call, Normalizer, Reference

SPAWN, READ_TEXT = "spawn", "read_text"
# In the order of `enum call_kind` in rootfs/guest/programs/interpreter.c.
PSEUDO_CALLS = (SPAWN, "mmap", "load", "store", "delay", READ_TEXT, "install_handler")


@dataclass(frozen=True)
class Statement:
    name: str
    origin: tuple[int, int]
    is_compat: bool
    arguments: tuple[Sampler, ...]
    target: str  # the name of the resource that it returns, or ""
    normalizer: Normalizer
    body: tuple[Statement, ...]

    def sample_call(self, draft: Draft) -> Call:
        """The caller appends it to `draft`. Calls that supply its resources are appended here."""
        outer_resources, draft.pending_resources = draft.pending_resources, []
        arguments = tuple(sampler(draft) for sampler in self.arguments)
        body = tuple(statement.sample_call(draft) for statement in self.body)
        variable = NO_VARIABLE
        if self.target:
            variable = draft.allocate_variable(get_resource_kind(self.target))
            draft.bindings[self.target] = Reference(variable)
        resources, draft.pending_resources = tuple(draft.pending_resources), outer_resources
        return Call(
            self.name,
            arguments,
            self.origin,
            self.is_compat,
            variable,
            self.normalizer,
            resources,
            body,
        )


@dataclass(frozen=True)
class Snippet:
    statements: tuple[Statement, ...]
    all_statements: tuple[Statement, ...]  # those of tasks too, as `Call.origin` indexes them


def list_produced_kinds(text: str, descriptions: Descriptions) -> set[str]:
    """The kinds of resource that the snippet `text` creates from none of the same kind."""
    produced, consumed = set[str](), set[str]()
    for statement in parse_statements(text):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        created = {
            node.args[0].id
            for node in ast.walk(statement)
            if isinstance(node, ast.Call)
            and ast.unparse(node.func) == "new"
            and isinstance(node.args[0], ast.Name)
        }
        consumed |= {x.id for x in names if isinstance(x.ctx, ast.Load)} - created - produced
        produced |= created | {x.id for x in names if isinstance(x.ctx, ast.Store)}
    kinds = set(map(get_resource_kind, produced)) - set(map(get_resource_kind, consumed))
    return kinds & descriptions.resources.keys()


class SnippetCompiler:
    def __init__(self, descriptions: Descriptions, abi: Abi, is_compat: bool) -> None:
        self.expression_compiler = ExpressionCompiler(descriptions, abi)
        self._descriptions, self._abi, self._is_compat = descriptions, abi, is_compat

    def compile_snippet(self, text: str, index: int) -> Snippet | None:
        """None if the ABI lacks one of its calls or constants."""
        all_statements: list[Statement] = []

        def compile_statement(node: ast.expr, target: str) -> Statement:
            assert isinstance(node, ast.Call)
            name = ast.unparse(node.func)
            is_pseudo = name in PSEUDO_CALLS
            if not is_pseudo and self._abi.get_call_number(name) is None:
                raise UnavailableError(name)
            arguments, body = (node.args[:1], node.args[1:]) if name == SPAWN else (node.args, [])
            samplers = tuple(map(self.expression_compiler.compile_expression, arguments))
            body_statements = tuple(
                compile_statement(x.value, x.target.id)
                if isinstance(x, ast.NamedExpr)
                else compile_statement(x, "")
                for x in body
            )
            normalizer = NORMALIZERS.get(target, Normalizer.RAW)
            if target in NORMALIZERS:
                target = ""
            elif target:
                resource = self._descriptions.resources[get_resource_kind(target)]
                normalizer = NORMALIZERS[resource.normalizer]
            origin, is_compat = (index, len(all_statements)), self._is_compat and not is_pseudo
            all_statements.append(
                Statement(name, origin, is_compat, samplers, target, normalizer, body_statements)
            )
            return all_statements[-1]

        statements = []
        try:
            for node in parse_statements(text):
                assert isinstance(node, ast.Assign | ast.Expr)
                target = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
                statements.append(compile_statement(node.value, target))
        except UnavailableError:
            return None
        except (ValueError, LookupError, AssertionError) as error:
            error.add_note(f"in the snippet {text!r}")
            raise
        return Snippet(tuple(statements), tuple(all_statements))
