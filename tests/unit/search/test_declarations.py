"""The names that a header declares, and how two versions of them differ."""

import pytest

from kxlab.source.search.changed_names import find_changed_names
from kxlab.source.search.declarations import parse_declarations


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("extern int first, *second[4] __read_mostly;", "first second"),
        ("typedef void (*handler_t)(int code);", "handler_t"),
        ("typedef __u32 __bitwise __le32;", "__le32"),
        ("typedef struct {\n\tint counter;\n} atomic_t;", "atomic_t.counter atomic_t"),
        ("struct forward;", ""),
        ("static_assert(sizeof(int) == 4);", ""),
        ("enum { FIRST, SECOND };", "FIRST SECOND"),
        ("enum state {\n\tOFF = F(1, 2),\n#define LAST OFF\n\tON,\n};", "LAST OFF ON state"),
        ("DECLARE_PER_CPU(struct item *, items);", "items"),
        ("DECLARE_STATIC_KEY_FALSE(enabled);", "enabled"),
        ("TRACE_EVENT(wake,\n\tTP_PROTO(int cpu)\n);", "trace_wake"),
        ("DEFINE_EVENT(template, wake,\n\tTP_PROTO(int cpu));", "trace_wake"),
        ('extern "C" {\nint get_count(void);\n#define LIMIT 1\n}', "LIMIT get_count"),
        ("static inline int get_count(void)\n{\n#define STEP 1\n\treturn n;\n}", "STEP get_count"),
        (
            "struct s {\n\tunsigned int __state, bit:1;\n\tint (*open)(int mode);\n"
            "\tunion {\n\t\tchar name[8] __aligned(8);\n\t};\n\tDECLARE_BITMAP(mask, 4);\n"
            "\tstruct_group(headers,\n\t\tint first;\n\t\tint last;\n\t);\n} __packed;",
            "s.__state s.bit s.open s.name s.mask s.headers s.first s.last s",
        ),
        ("struct s " + "{(" * 2000, "s"),
        (")}] ; enum {,}; TRACE_EVENT(); DEFINE_X();", "DEFINE_X"),
    ],
    ids=lambda value: value[:30],
)
def test_declared_names(text, expected_names):
    names = [
        f"{declaration.parent_name}.{declaration.name}".lstrip(".")
        for declaration in parse_declarations("a.h", f"{text}\n")
    ]
    assert names == expected_names.split()


@pytest.mark.parametrize(
    ("base_text", "patched_text", "expected_kinds"),
    [
        ("int get(int a);", "/* text */\nint  get(int a);", {}),
        ("int get(int a);", "int get(int a, int b);", {"get": "SIGNATURE"}),
        ("int get(int a);", "#ifdef CONFIG_A\nint get(int a);\n#endif", {"get": "SIGNATURE"}),
        ("int get(int a);", "int put(int a);", {"get": "REMOVED", "put": "ADDED"}),
        ("#define GET(a) \\\n\t1", "#define GET(a) \\\n\t2", {"GET": "BODY"}),
        ("#define GET(a) 1", "#define GET(a, b) 1", {"GET": "SIGNATURE"}),
        ("int get(void)\n{\n\tf();\n}", "int get(void)\n{\n\tg();\n}", {"get": "BODY"}),
        ("enum e { A, B };", "enum e { A, C, B };", {"e": "BODY", "C": "ADDED"}),
        (
            "struct s {\n\tint a;\n\tint b;\n\tint c;\n\tint d;\n};",
            "struct s {\n\tlong a;\n#ifdef CONFIG_A\n\tint b;\n#endif\n\tint d;\n};",
            {"a": "SIGNATURE", "b": "SIGNATURE", "c": "REMOVED", "s": "BODY"},
        ),
    ],
)
def test_changed_names(base_text, patched_text, expected_kinds):
    changes = find_changed_names(
        parse_declarations("a.h", base_text), parse_declarations("a.h", patched_text)
    )
    assert {change.declaration.name: change.kind.name for change in changes} == expected_kinds
