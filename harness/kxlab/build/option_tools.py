"""The Kconfig options that depend on a tool of the host, and that Kconfig drops without it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kxlab.build.kconfig import KconfigRequest, Options, parse_config
from kxlab.cache import compute_sha256

_SYSTEM_PREFIX = Path("/usr")  # the sandbox has no other programs than these and the toolchain's
_MIN_PAHOLE_VERSION = 121  # for DWARF 5


@dataclass(frozen=True)
class _ToolRequirement:
    option_pattern: str
    description: str
    is_met: Callable[[Options], bool]  # by the results of Kconfig's own probes
    file_patterns: tuple[str, ...] = ()  # the tool's files, below _SYSTEM_PREFIX

    def select_options(self, names: list[str]) -> list[str]:
        return list(filter(re.compile(self.option_pattern).fullmatch, names))


_REQUIREMENTS = (
    _ToolRequirement(
        r"DEBUG_INFO_BTF(_\w+)?|SCHED_CLASS_EXT",
        "pahole 1.21 or later in /usr/bin",
        lambda config: int(config.get("PAHOLE_VERSION") or 0) >= _MIN_PAHOLE_VERSION,
        ("bin/pahole",),
    ),
    _ToolRequirement(
        r"(\w+_)?RUST(_\w+)?",
        "rustc and bindgen in /usr/bin, with Rust's library source",
        lambda config: config.get("RUST_IS_AVAILABLE") == "y",
        ("bin/rustc", "bin/bindgen", "lib/rustlib/src/rust/library/core/src/lib.rs"),
    ),
    _ToolRequirement(
        r"LTO|LTO_CLANG(_\w+)?",
        "clang, ld.lld and LLVM's binutils (--cc llvm)",
        lambda config: config.get("LD_IS_LLD") == "y",
    ),
    _ToolRequirement(
        r"CFI|CFI_CLANG|KMSAN|AUTOFDO_CLANG|PROPELLER_CLANG",
        "clang (--cc clang or --cc llvm)",
        lambda config: config.get("CC_IS_CLANG") == "y",
    ),
    _ToolRequirement(
        r"GCC_PLUGINS|GCC_PLUGIN_\w+",
        "gcc with its plugin headers (Debian's gcc-N-plugin-dev)",
        lambda config: config.get("GCC_PLUGINS") == "y",
        ("lib/gcc*/*/*/plugin/include/plugin-version.h",),
    ),
)


def explain_dropped_options(request: KconfigRequest, config: Options) -> list[str]:
    """A message for each missing tool, with the options of `request` that `config` lacks for it."""
    dropped = [name for name in _get_requested_options(request) if config.get(name, "n") == "n"]
    messages = []
    for requirement in _REQUIREMENTS:
        names = [f"CONFIG_{name}" for name in requirement.select_options(dropped)]
        if names and not requirement.is_met(config):
            messages.append(f"Kconfig dropped {', '.join(names)}: needs {requirement.description}")
    return messages


def hash_option_tools(request: KconfigRequest) -> list[str]:
    """The hashes of the installed tools that `request` depends on, for a build's cache key."""
    options = _get_requested_options(request)
    return [
        compute_sha256(path)
        for requirement in _REQUIREMENTS
        if requirement.select_options(options)
        for pattern in requirement.file_patterns
        for path in sorted(_SYSTEM_PREFIX.glob(pattern))
        if path.is_file()
    ]


def _get_requested_options(request: KconfigRequest) -> list[str]:
    """A complete config also has the results of probes, such as HAVE_RUST, which are left out."""
    options = parse_config(request.complete_config) | dict(request.options)
    return [
        name
        for name, value in options.items()
        if value in ("y", "m") and not re.match(r"HAVE_|ARCH_|RUST_IS_AVAILABLE", name)
    ]
