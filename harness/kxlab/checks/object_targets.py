"""Plans the targets that only compile objects. `compile` and `series` share them."""

from collections.abc import Collection, Sequence

from kxlab.build import toolchain
from kxlab.config.architecture import Arch, find_arches_for_path, get_arch
from kxlab.model.spec import TargetSpec

OBJECT_TARGET_NAME = "objects"


def plan_object_targets(
    target_name: str,
    arches: Sequence[Arch],
    compilers: Sequence[str],
    changed_paths: Collection[str],
) -> list[TargetSpec]:
    """Targets for `arches`, those that they bring, and those whose directory has `changed_paths`.

    With no `compilers`, each architecture has its own.
    """
    shards = {arch.name: arch.name for arch in arches}
    for arch in arches:
        shards |= {name: arch.name for name in arch.compile_with if name not in shards}
    for path in changed_paths:
        for arch in find_arches_for_path(path):
            shards.setdefault(arch.name, arches[0].name)
    compilers_by_arch = {
        name: [
            cc
            for cc in compilers or get_arch(name).compile_compilers
            if not toolchain.explain_unsupported_compiler(get_arch(name), cc)
        ]
        for name in shards
    }
    peer_arches = tuple(name for name, names in compilers_by_arch.items() if names)
    return [
        TargetSpec(
            name,
            cc,
            name=target_name,
            boot=False,
            objects_only=True,
            peer_arches=() if index else peer_arches,
            shard_arch=shards[name],
        )
        for name in peer_arches
        for index, cc in enumerate(compilers_by_arch[name])
    ]
