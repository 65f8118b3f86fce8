"""The positional arguments of `run` and `blame`: one git range, or patches."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kxlab.errors import InputError
from kxlab.pipeline.request import Request
from kxlab.source.repository.git import Repository
from kxlab.source.resolution import find_enclosing_tree
from kxlab.source.tarball_import import is_kernel_tree

# A..B, A...B or COMMIT^!. No revision starts or ends with a slash, as the parts of a/../b do.
_RANGE = re.compile(r"(?!https?://)(?P<base>.*?)(?<!/)\.{2,3}(?!/)(?P<head>.*)|(?P<commit>.+)\^!")


def apply_change_arguments(request: Request, arguments: Sequence[str]) -> Request:
    """Return `request` with the base and head, or the patches, that `arguments` name."""
    source_root = Path(request.tree) if request.tree else find_enclosing_tree(Path.cwd())
    has_git = source_root and (source_root / ".git").exists()
    repository = Repository(source_root) if source_root and has_git else None
    if request.patches:
        raise InputError(
            f"--patch and the argument {arguments[0]} both name the change",
            "Give every patch as an argument, as in `kxlab run 00*.patch`.",
        )
    for argument in arguments:
        if is_kernel_tree(Path(argument)):
            raise InputError(f"{argument} is a kernel tree, not a patch", f"Use --tree {argument}.")
        if os.path.lexists(argument):
            continue
        if match := _RANGE.fullmatch(argument):
            if len(arguments) > 1 or request.base or request.head:
                raise InputError(
                    f"the range {argument} names both sides",
                    "Give it without --base, --head or another argument.",
                )
            return _apply_range(request, match, repository)
        if repository and argument != "-" and repository.find_commit(argument):
            raise InputError(
                f"{argument} is one revision, not a range",
                f"Give {argument}.. for the commits after it, or '{argument}^!' for that commit.",
            )
    return replace(request, patches=tuple(arguments))


def _apply_range(request: Request, match: re.Match[str], repository: Repository | None) -> Request:
    if not repository:
        raise InputError(
            f"{match[0]} is a git range, and {request.tree or 'the current directory'} "
            "is not a kernel's git tree",
            "Change to one, or name it with --tree DIR.",
        )
    base = f"{match['commit']}^" if match["commit"] else match["base"] or "HEAD"
    head = match["commit"] or match["head"] or "HEAD"
    commits = map(repository.resolve_commit, (base, head))
    if not repository.list_commits(*commits, "-1"):
        raise InputError(
            f"the range {match[0]} has no commit",
            f"Start it before the series, as in {head}~3..{head}, "
            "or test uncommitted edits with --base HEAD.",
        )
    return replace(request, base=base, head=head)
