"""A link error of one side, before it is compared with the other side."""

from dataclasses import dataclass
from enum import StrEnum

from kxlab.build.object_compiler.listing import KbuildObject


class Category(StrEnum):
    UNDEFINED = "undefined"
    NAMESPACE = "namespace"
    GPL_ONLY = "gpl-only"
    SECTION_MISMATCH = "section-mismatch"
    DUPLICATE = "duplicate"
    LICENSE = "license"


@dataclass(frozen=True)
class Defect:
    category: Category
    symbol: str
    kbuild_object: KbuildObject  # the caller, the new definer, or a member of the module
    message: str
    related_objects: tuple[KbuildObject, ...] = ()  # those of this config that show the cause
    is_confirmed: bool = True  # False if no compiled object shows the cause
