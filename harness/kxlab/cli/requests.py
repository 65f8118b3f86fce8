"""Converts the options of `run`, `bench` and `blame` to a Request."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kxlab.cli.change_arguments import apply_change_arguments
from kxlab.cli.options import split_values
from kxlab.config.architecture import DATA_DIRECTORY
from kxlab.errors import InputError, require_utf8
from kxlab.pipeline.request import Request
from kxlab.source.resolution import find_enclosing_tree

# An option has the same name as its Request field, unless _FIELD_BY_OPTION maps it.
_COMMA_SEPARATED = (
    "arch",
    "cc",
    "profile",
    "package",
    "kselftest",
    "kunit",
    "bench",
    "check",
    "skip",
)
_REPEATED = ("patch", "prereq", "append", "test", "accept")
_FIELD_BY_OPTION = {
    "patch": "patches",
    "bench": "benches",
    "skip": "skipped_checks",
    "accept": "acceptances",
}
_FIELD_BY_OPTION |= {x: f"{x}s" for x in ("prereq", "package", "test", "kselftest", "check")}


def create_request(
    parameters: Mapping[str, Any], use_example: bool = False, require_change: bool = True
) -> Request:
    """`parameters` maps a command's parameter names to values. "out" is already validated."""
    fields = {}
    for name, value in parameters.items():
        if name in _COMMA_SEPARATED:
            value = split_values(value)
        elif name in _REPEATED:
            value = tuple(value or ())
        fields[_FIELD_BY_OPTION.get(name, name)] = value
    change_arguments = fields.pop("change", None)
    fields.pop("verbose", None)
    request = Request(**fields)
    if change_arguments:
        request = apply_change_arguments(request, change_arguments)
    elif require_change and not request.patches:
        patches = _get_default_patches(request.tree, request.base, use_example)
        request = replace(request, patches=patches)
    _check_recorded_text(request)
    return request


def _check_recorded_text(request: Request) -> None:
    """Raise InputError, before any build, for text that result.json cannot encode."""
    for path in (request.config, *request.tests, *request.benches):
        require_utf8(Path(path).name)
    for text in (request.accept_growth, request.export, *request.append):
        require_utf8(text)


def _get_default_patches(tree: str, base: str, use_example: bool) -> tuple[str, ...]:
    """Without --patch, the change has to come from git or from a second tree."""
    source_root = Path(tree) if tree else find_enclosing_tree(Path.cwd())
    if base or (source_root and ((source_root / ".git").exists() or not source_root.exists())):
        return ()
    if use_example and not source_root:
        return (str((DATA_DIRECTORY / "examples" / "inline-switch-tail").resolve()),)
    raise InputError(
        f"there is no change to test: {source_root or Path.cwd()} is not a kernel's git tree",
        "Change to one or name it with --tree DIR, or give a patch, as in `kxlab run fix.patch`.",
    )
