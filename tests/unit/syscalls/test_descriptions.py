"""The descriptions of system calls, and their language."""

import ast
from random import Random

import pytest

from kxlab.workloads.syscall_programs.descriptions import load_descriptions, parse_statements
from kxlab.workloads.syscall_programs.generator import PROGRAMS_PER_WEIGHT, list_enabled_groups
from kxlab.workloads.syscall_programs.program import Bytes, Reference
from kxlab.workloads.syscall_programs.snippets import SnippetCompiler


@pytest.fixture
def sample_snippet(get_generator):
    generator = get_generator("x86_64")
    compiler = SnippetCompiler(load_descriptions(), generator.abis[0], is_compat=False)

    def sample_calls(text, seed=0):
        snippet = compiler.compile_snippet(text, 0)
        draft = generator.create_draft(Random(seed), [0])
        draft.is_exact = True
        return snippet and [statement.sample_call(draft) for statement in snippet.statements]

    return sample_calls


def test_every_snippet_compiles_in_an_abi_of_x86_64(get_generator):
    generator = get_generator("x86_64")
    dropped_snippets = [
        text
        for index, text in enumerate(generator.snippet_texts)
        if not generator.get_snippet(index, False) and not generator.get_snippet(index, True)
    ]
    assert len(generator.snippet_texts) > 100
    assert dropped_snippets == []


def test_every_constant_exists_in_some_abi(get_generator):
    names = {
        node.id
        for text in load_descriptions().list_expressions()
        for statement in parse_statements(text)
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and node.id.lstrip("_")[:1].isupper()
    }
    assert "O_RDWR" in names
    for arch_name in ("x86_64", "s390x", "arm"):
        for abi in get_generator(arch_name).abis:
            names -= abi.values.keys()
    assert names == set()


def test_group_needs_all_of_its_options():
    groups = load_descriptions().groups
    index = next(index for index, group in enumerate(groups) if group.needs)
    assert index not in list_enabled_groups({})
    assert index in list_enabled_groups(dict.fromkeys(groups[index].needs, "y"))


@pytest.mark.parametrize("text", ["no_such_call(1)", "close(NO_SUCH_CONSTANT)"])
def test_snippet_with_an_unavailable_name_is_dropped(sample_snippet, text):
    assert sample_snippet(text) is None


def test_unavailable_flag_is_dropped_alone(sample_snippet):
    [call] = sample_snippet("close([NO_SUCH_CONSTANT, O_RDWR])")
    assert call.arguments[0].label == "O_RDWR"


def test_unknown_type_is_an_error_that_names_the_snippet(sample_snippet):
    with pytest.raises(ValueError, match="no_such_type is not a type") as raised:
        sample_snippet("close(no_such_type)")
    assert raised.value.__notes__ == ["in the snippet 'close(no_such_type)'"]


def test_strings_concatenate_and_repeat(sample_snippet):
    [call] = sample_snippet("chdir('a/' * 2 + 'b' + 'c')")
    assert call.arguments[0].target == Bytes(b"a/a/bc\0")


def test_type_with_a_digit_keeps_its_value(sample_snippet):
    text = "lseek(io_size1, io_size2, io_size); lseek(io_size1, io_size2, io_size)"
    snippets = [sample_snippet(text, seed) for seed in range(20)]
    assert all(first.arguments[:2] == second.arguments[:2] for first, second in snippets)
    assert any(first.arguments[0] != first.arguments[1] for first, _ in snippets)
    assert any(first.arguments[2] != second.arguments[2] for first, second in snippets)


def test_assigned_resource_is_used_by_later_calls(sample_snippet):
    first, second, user = sample_snippet("file = dup(0); file2 = dup(0); dup3(file2, file, 0)")
    assert first.variable != second.variable
    assert user.arguments[:2] == (Reference(second.variable), Reference(first.variable))


def test_corpus_assigns_each_action_to_two_programs(get_generator):
    generator = get_generator("x86_64")
    assigned_actions = [
        action
        for program_id in range(generator.total_weight * PROGRAMS_PER_WEIGHT)
        for action in generator._list_assigned_actions(program_id)
    ]
    actions = [x for group in generator.groups.values() for x in (*group.calls, *group.waits)]
    assert sorted(assigned_actions) == sorted(actions * 2)


def test_program_runs_its_assigned_actions(get_generator):
    generator = get_generator("x86_64")
    program_id = min(
        (x for x in range(generator.total_weight) if len(generator._list_assigned_actions(x)) > 1),
        key=lambda x: len(generator._list_assigned_actions(x)),
    )
    for seed in range(5):
        snippets = {x.origin[0] for x in generator.generate_program(seed, program_id).list_calls()}
        assert snippets >= set(generator._list_assigned_actions(program_id))
