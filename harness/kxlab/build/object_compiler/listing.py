"""Asks kbuild which objects a config has. A single make target compiles any file, used or not."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from posixpath import basename, dirname, normpath

from kxlab.model.base import Record

_GOAL_NAME = "objects.kxlab-query"
_MEMBERS = "$(call real-search,$(patsubst $(obj)/%,%,$(module)),.o,-objs -y -m)"
# kbuild descends towards a goal as far as the config allows, and this rule runs there.
QUERY_RULE = (
    "%.kxlab-query: ; @:"
    "$(info kxlab builtin $(obj) $(if $(need-builtin),$(real-obj-y)) $(lib-y))"
    "$(foreach module,$(filter %.o,$(obj-m)),"
    f"$(info kxlab module $(obj) $(module) $(addprefix $(obj)/,{_MEMBERS})))"
    "$(info kxlab other $(obj) $(targets) $(always-y))"
    "$(info kxlab subdirectories $(obj) $(subdir-ym))"
)
_OUTPUT_LINE = re.compile(r"(?m)^kxlab (\w+) (\S+)(.*)")
_SAFE_PATH = re.compile(r"\w[\w.+,/-]*")


class KbuildObject(Record, frozen=True):
    path: str  # the make target, which may contain ".."
    directory: str  # that of the Makefile which lists it
    module: str = ""  # the path of its module's object; empty if it is not part of one
    is_linked: bool = True  # False if it is part of neither vmlinux nor a module, as in a vDSO

    @property
    def source_stem(self) -> str:
        """Its source's path without the suffix. Some rules add one more, as in NAME.nvhe.o."""
        path = normpath(self.path)
        return f"{dirname(path)}/{basename(path).partition('.')[0]}"


class DirectoryListing(Record, frozen=True):
    objects: tuple[KbuildObject, ...] = ()
    subdirectories: tuple[str, ...] = ()


def get_source_stem(path: str) -> str:
    return KbuildObject(path, "").source_stem


def list_ancestors(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents if parent.name]


def list_query_goals(directories: Collection[str]) -> list[str]:
    return [f"{directory}/{_GOAL_NAME}" for directory in directories if is_safe_path(directory)]


def is_safe_path(path: str) -> bool:
    """Whether `path` is inside the tree, and can be a make goal."""
    return bool(_SAFE_PATH.fullmatch(path)) and not normpath(path).startswith("..")


def parse_listings(log: str) -> dict[str, DirectoryListing]:
    """The listing of each directory that kbuild entered, from the output of QUERY_RULE."""
    objects: dict[str, dict[str, KbuildObject]] = {}
    subdirectories: dict[str, tuple[str, ...]] = {}
    for kind, directory, operands in _OUTPUT_LINE.findall(log):
        paths = [path.removeprefix("./") for path in operands.split()]
        directory_objects = objects.setdefault(directory, {})
        if kind == "subdirectories":
            subdirectories[directory] = tuple(filter(is_safe_path, paths))
            continue
        module = paths.pop(0) if kind == "module" else ""
        modules = {each.module for each in directory_objects.values()}
        for path in paths:
            if path.endswith(".o") and is_safe_path(path) and (module or path not in modules):
                kbuild_object = KbuildObject(path, directory, module, kind != "other")
                directory_objects.setdefault(path, kbuild_object)
    return {
        directory: DirectoryListing(tuple(by_path.values()), subdirectories.get(directory, ()))
        for directory, by_path in objects.items()
    }
