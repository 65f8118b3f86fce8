"""Which KUnit suites cover a changed file."""

from fnmatch import fnmatchcase

import pytest

from kxlab.cache import Cache
from kxlab.model.base import Sides
from kxlab.source.store import REGULAR, File, SourceStore
from kxlab.workloads.kunit_discovery import Relation, find_suites
from kxlab.workloads.kunit_selection import create_suite_glob

SOURCE = """static int round_up(int value)
{
\treturn value + 1;
}

int scale_value(int value)
{
\treturn round_up(value);
}

int other_value(void)
{
\treturn 0;
}
"""


def format_suite(statement):
    return (
        f"static void test_case(struct kunit *test)\n{{\n{statement}\n}}\n\n"
        'static struct kunit_suite suite = {\n\t.name = "suite",\n};\n'
    )


@pytest.fixture
def find_relations(tmp_path):
    """Returns the relation of each suite in `files` to a change of round_up in `path`."""

    def find_for_change(path, files):
        files = {path: SOURCE} | files
        with Cache(tmp_path / "cache") as cache:
            store = SourceStore(cache)
            base = store.import_files(
                files, lambda paths: [File(REGULAR, files[each].encode()) for each in paths]
            )
            changed_file = File(REGULAR, files[path].replace("+ 1", "+ 2").encode())
            sources = Sides(base, store.derive_source(base, {path: changed_file}))
            return {each.file.path: each.relation for each in find_suites(store, sources, [path])}

    return find_for_change


@pytest.mark.parametrize(
    ("suite_path", "statement", "expected"),
    [
        ("lib/math/tests/all.c", '#include "../scale.c"', Relation.SAME_UNIT),
        ("lib/math/test_scale.c", "", Relation.SAME_STEM),
        ("lib/math/tests/scale_kunit.c", "", Relation.SAME_STEM),
        ("lib/scale-test.c", "other_value();", Relation.SAME_STEM),
        ("net/scale-test.c", "", None),
        ("lib/math/ratio_test.c", "scale_value(1);", Relation.NEIGHBOUR),
        ("lib/math/ratio_test.c", "other_value();", None),
        ("lib/math/ratio_test.c", "round_up(1); /* scale_value */ ops->scale_value();", None),
        ("net/ratio_test.c", "scale_value(1);", Relation.USER),
        ("net/ratio_test.c", "scale_twice(1);", Relation.USER),
    ],
)
def test_the_relation_of_a_suite_to_a_changed_file(find_relations, suite_path, statement, expected):
    files = {
        suite_path: format_suite(statement),
        "include/linux/scale.h": "#define scale_twice(x) scale_value(2 * (x))\n",
    }
    assert find_relations("lib/math/scale.c", files).get(suite_path) == expected


def test_a_source_file_includes_its_suite(find_relations):
    files = {"fs/scale.c": f'{SOURCE}#include "tests/all.c"\n', "fs/tests/all.c": format_suite("")}
    assert find_relations("fs/scale.c", files) == {"fs/tests/all.c": Relation.SAME_UNIT}


def test_a_source_file_contains_its_suite(find_relations):
    files = {"fs/scale.c": SOURCE + format_suite("")}
    assert find_relations("fs/scale.c", files) == {"fs/scale.c": Relation.SAME_UNIT}


@pytest.mark.parametrize(("option", "expected"), [("MAP", Relation.SAME_OPTION), ("I2C", None)])
def test_a_suite_covers_the_files_that_are_built_with_its_subject(find_relations, option, expected):
    files = {
        "drivers/map/Makefile": f"obj-$(CONFIG_MAP) += map.o\nobj-$(CONFIG_{option}) += cache.o\n",
        "drivers/map/map.c": "int map;\n",
        "drivers/map/map-kunit.c": format_suite(""),
    }
    assert find_relations("drivers/map/cache.c", files).get("drivers/map/map-kunit.c") == expected


def test_a_name_that_many_suites_use_is_not_their_subject(find_relations):
    files = {f"net/{name}_test.c": format_suite("scale_value(1);") for name in "abcd"}
    assert find_relations("lib/scale.c", files) == {}


@pytest.mark.parametrize("names", [["list"], ["list", "klist"], ["a.b c", "a-b"], ["list", ""]])
def test_the_glob_matches_every_suite(names):
    glob = create_suite_glob(names)
    assert all(fnmatchcase(name, glob) for name in names)
    assert not {".", " "} & set(glob)
    assert fnmatchcase("hash", glob) == ("" in names)
