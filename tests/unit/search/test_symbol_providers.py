import pytest

from kxlab.source.search.symbol_providers import ProviderSearch, SiteKind

MAKEFILE = {"lib/Makefile": "obj-y += a.o\n"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("int target(void)\n{\n}\n", SiteKind.DEFINITION),
        ("inline int target(void)\n{\n}\n", SiteKind.DEFINITION),
        ("__printf(1, 2) int\ntarget(const char *format, ...)\n{\n}\n", SiteKind.DEFINITION),
        ("struct table target[4] = {};\n", SiteKind.DEFINITION),
        ("void (*__initdata target)(void);\n", SiteKind.DEFINITION),
        ("int target(void)\n\t__weak __alias(other);\n", SiteKind.DEFINITION),
        ("static int\ntarget(void)\n{\n}\n", SiteKind.STATIC_DEFINITION),
        ("DEFINE_PER_CPU(int, target);\n", SiteKind.MACRO_ARGUMENT),
        ('asm(".globl target\\n");\n', SiteKind.MACRO_ARGUMENT),
        ("int target(void);\n", SiteKind.DECLARATION),
        ("extern int target;\n", SiteKind.DECLARATION),
        ("int other(int target)\n{\n\treturn target;\n}\n", None),
        ("struct target {\n};\n", None),
        ("/*\nint target;\n*/\n", None),
    ],
)
def test_mention_is_classified(source_store, create_sources, text, expected):
    search = ProviderSearch(source_store, create_sources(MAKEFILE | {"lib/a.c": text}).base)
    kinds = [site.kind for site in search.find_definitions(["target"])["target"]]
    assert kinds == ([expected] if expected else [])


def test_exports_follow_the_patch(source_store, create_sources):
    new_text = "#ifdef CONFIG_A\nEXPORT_SYMBOL_NS_GPL(added,\n\tCORE);\n#endif\n"
    sources = create_sources(MAKEFILE | {"lib/a.c": "EXPORT_SYMBOL(old);\n"}, {"lib/a.c": new_text})
    base, patched = (ProviderSearch(source_store, source) for _, source in sources.items())
    assert [site.path for site in base.find_exports("old")] == ["lib/a.c"]
    assert base.find_exports("added") == patched.find_exports("old") == []
    [site] = patched.find_exports("added")
    assert (str(site.condition), site.is_gpl_only, site.namespace) == ("CONFIG_A", True, "CORE")


def test_default_namespace_of_a_makefile_leaves_the_namespace_open(source_store, create_sources):
    files = {
        "lib/Makefile": "ccflags-y += -DDEFAULT_SYMBOL_NAMESPACE=CORE\nobj-y += a.o\n",
        "lib/a.c": "EXPORT_SYMBOL(target);\n",
    }
    [site] = ProviderSearch(source_store, create_sources(files).base).find_exports("target")
    assert site.namespace is None
