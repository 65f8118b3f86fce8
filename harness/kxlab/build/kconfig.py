"""Kconfig files as mappings, and the layers that make up a target's request."""

import re
import tomllib
from collections.abc import Callable, Mapping

from kxlab.config.architecture import Arch, list_arch_directories
from kxlab.errors import InputError, suggest_name
from kxlab.model.base import Record, Sides
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.source.kbuild.kconfig import find_defined_options
from kxlab.user_text import read_user_text

Options = dict[str, str]  # name, without CONFIG_, to value; "n" for one that is not set

LEAN, DEFCONFIG, ALLMODCONFIG = "lean", "defconfig", "allmodconfig"
_OPTION_LINE = re.compile(r"\s*(?:CONFIG_(\w+)\s*=\s*(.*?)|#\s*CONFIG_(\w+) is not set)\s*")
_COMPLETE_CONFIG_HEADER = re.compile(
    r"(?m)^# (Automatically generated|Linux/\S+ .* Kernel Configuration)"
)
# This line in a profile names an option that the profile requires.
_REQUIRED_OPTION_LINE = re.compile(r"(?m)^# needs: CONFIG_(\w+)$")


class KconfigRequest(Record, frozen=True):
    """A requested config. Each side resolves it with its own Kconfig files."""

    config_target: str = "allnoconfig"  # a make target; unused if `complete_config` is set
    complete_config: str = ""
    options: frozendict[str, str] = frozendict()
    # The subset of `options` that only the guest requires.
    boot_options: frozendict[str, str] = frozendict()
    required_options: tuple[str, ...] = ()


def parse_config(text: str) -> Options:
    options: Options = {}
    for line in text.split("\n"):
        if match := _OPTION_LINE.fullmatch(line):
            name = match[1] or match[3]
            options.pop(name, None)  # among a choice's members, Kconfig uses the last
            options[name] = match[2] if match[1] else "n"
    return options


def validate_fragment(fragment: Fragment) -> None:
    for line_number, line in enumerate(fragment.text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#") and not _OPTION_LINE.fullmatch(line):
            raise InputError(
                f"{fragment.name}:{line_number}: not a Kconfig setting: {line.strip()[:80]!r}",
                "Write CONFIG_NAME=value, in capitals, or '# CONFIG_NAME is not set'.",
            )


def render_config(options: Mapping[str, str]) -> str:
    return "".join(
        f"# CONFIG_{name} is not set\n" if value == "n" else f"CONFIG_{name}={value}\n"
        for name, value in options.items()
    )


def find_unmet_options(requested: Mapping[str, str], actual: Options) -> tuple[str, ...]:
    return tuple(f"CONFIG_{k}={v}" for k, v in requested.items() if actual.get(k, "n") != v)


def diff_configs(base: Options, patched: Options) -> dict[str, Sides[str]]:
    pairs = {k: Sides(base.get(k, "n"), patched.get(k, "n")) for k in sorted({*base, *patched})}
    return {f"CONFIG_{name}": pair for name, pair in pairs.items() if pair.base != pair.patched}


def load_profiles() -> dict[str, str]:
    files = (
        file
        for directory in list_arch_directories()
        for file in sorted(directory.glob("profiles/*.config"))
    )
    return {LEAN: "", DEFCONFIG: ""} | {file.stem: read_user_text(file) for file in files}


def split_profile(profile: str) -> list[str]:
    profiles = load_profiles()
    parts = [part.strip().lower() for part in profile.split("+")]
    for part in parts:
        if part not in profiles:
            raise InputError(f"unknown profile {part!r}", suggest_name(part, profiles))
    return parts


def _find_renamed_options(read_file: Callable[[str], str]) -> dict[str, str]:
    """The options that have another name in this tree than in kxlab's configs."""
    return {
        bundled_name: tree_name
        for path, names in tomllib.loads(
            (list_arch_directories()[0] / "renames.toml").read_text()
        ).items()
        for bundled_name, tree_name in names.items()
        if tree_name in find_defined_options(read_file(path))
    }


def create_allmodconfig_request() -> KconfigRequest:
    text = (list_arch_directories()[0] / "objects.config").read_text()
    return KconfigRequest(ALLMODCONFIG, options=frozendict(parse_config(text)))


def create_request(
    spec: TargetSpec, arch: Arch, read_file: Callable[[str], str], extra_config: str = ""
) -> KconfigRequest:
    """`read_file` reads this side's tree. `extra_config` is what a rootfs or a test requires."""
    parts = split_profile(spec.profile)
    user_config = spec.config.text if spec.config else ""
    complete_config = user_config if _COMPLETE_CONFIG_HEADER.search(user_config) else ""
    config_target = spec.defconfig or (arch.kernel.defconfig if DEFCONFIG in parts else "")

    def read_bundled_config(name: str) -> str:
        return (list_arch_directories()[0] / name).read_text()

    renames = _find_renamed_options(read_file)

    def merge_layers(*layers: str) -> Options:
        return {renames.get(k, k): v for k, v in parse_config("\n".join(layers)).items()}

    lean_layers = [
        read_bundled_config("common.config"),
        read_user_text(arch.get_file_path("kernel.config")),
    ]
    guest_layers = [
        read_bundled_config("guest.config"),
        read_user_text(arch.get_file_path("boot.config")),
        extra_config,
    ]
    profiles = load_profiles()
    profile_layers = [profiles[part] for part in parts]
    overrides = [arch.get_file_path(f"profiles/{part}.config") for part in parts]
    profile_layers += [read_user_text(file) for file in overrides if file.exists()]
    tree_layers = [read_file(path) for path in spec.fragments]
    user_layers = [*profile_layers, "" if complete_config else user_config]
    required_options = tuple(_REQUIRED_OPTION_LINE.findall("\n".join(profile_layers)))
    if not config_target and not complete_config:
        return KconfigRequest(
            options=frozendict(
                merge_layers(*lean_layers, *guest_layers, *tree_layers, *user_layers)
            ),
            required_options=required_options,
        )
    guest_layers = guest_layers if spec.boot else [extra_config]
    options = merge_layers(*tree_layers, *guest_layers, *user_layers)
    boot_options = {k: v for k, v in merge_layers(*guest_layers).items() if options[k] == v}
    return KconfigRequest(
        config_target,
        complete_config,
        frozendict(options),
        frozendict(boot_options),
        required_options,
    )
