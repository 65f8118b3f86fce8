"""Finds the modules that a patch leaves without a MODULE_LICENSE."""

from collections.abc import Iterator

from kxlab.build.object_compiler.listing import KbuildObject
from kxlab.checks.compile.link.comparison import Comparison
from kxlab.checks.compile.link.defect import Category, Defect
from kxlab.checks.compile.link.object_set import ObjectSet, get_module_name


def find_missing_licenses(comparison: Comparison, rules_changed: bool) -> Iterator[Defect]:
    old, new = comparison.old, comparison.new
    old_members = {each.module: each for each in old.compiled}
    callers = comparison.callers if rules_changed else comparison.changed_objects
    for module, member in {each.module: each for each in callers if each.module}.items():
        old_member = old_members.get(module)
        may_have_lost_license = rules_changed or old.get_compiled_modinfo(module, "license")
        if old_member and not may_have_lost_license:
            continue
        if _lacks_license(new, member) and not (old_member and _lacks_license(old, old_member)):
            message = (
                f"missing MODULE_LICENSE() in {get_module_name(member)} ({module}). "
                "Add one to a source file of the module."
            )
            siblings = [each for each in new.list_members(member) if each != member]
            yield Defect(Category.LICENSE, "MODULE_LICENSE", member, message, tuple(siblings))


def _lacks_license(objects: ObjectSet, member: KbuildObject) -> bool:
    if objects.get_compiled_modinfo(member.module, "license"):
        return False
    if objects.guess_modinfo(member, "license"):
        return False
    return objects.confirm_modinfo(member, "license", is_exhaustive=True) == set()
