"""Finds benchmarks by name or path, and reads their opening comments."""

import difflib
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from kxlab.build import kconfig
from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.errors import InputError, suggest_name
from kxlab.model.measures import SWITCH_BENCHMARKS
from kxlab.model.spec import Benchmark
from kxlab.user_text import normalize_source

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,59}")

_KEYS = ("unit", "packages", "config", "memory", "cpus", "probe")
_C_COMMENTS = re.compile(r"(?:\s*(?://.*|/\*(?s:.*?)\*/))*")
_SHELL_COMMENTS = re.compile(r"(?:\s*#.*)*")
_DECORATION = re.compile(r"^\s*(?:/\*+|\*(?!/)|//+|#+)?\s*|\s*\*/\s*$")
_DIRECTIVE_PREFIXES = ("!", "SPDX-", "shellcheck ")
_MAX_HEADER_BYTES = 8192


def find_built_in_files() -> dict[str, Path]:
    patterns = ("guest/bench/*.c", "benches/*.c", "benches/*.sh")
    files = (file for pattern in patterns for file in ROOTFS_DIRECTORY.glob(pattern))
    return dict(sorted((file.stem.replace("_", "-"), file) for file in files))


def load_built_in_benchmarks() -> list[Benchmark]:
    return [
        parse_benchmark(name, file.name, file.read_bytes(), True)
        for name, file in find_built_in_files().items()
    ]


def load_benchmarks(
    arguments: Sequence[str], command: str, read_file: Callable[[str], bytes]
) -> tuple[Benchmark, ...]:
    """`arguments` are names and paths; `command` is a shell command to measure, or ""."""
    benchmarks = list(
        {
            (b.name, b.text): b
            for b in (_load_benchmark(argument, read_file) for argument in arguments)
        }.values()
    )
    if command:
        text = f"# unit: run\nexec /kxlab/init --measure 1 sh -c {shlex.quote(command)}\n"
        benchmarks.append(
            parse_benchmark("command", "--command", text.encode(errors="surrogateescape"))
        )
    names = [benchmark.name for benchmark in benchmarks]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two benchmarks are called {duplicates[0]}", "Rename a file.")
    return tuple(benchmarks)


def _load_benchmark(argument: str, read_file: Callable[[str], bytes]) -> Benchmark:
    built_in_files, path = find_built_in_files(), Path(argument)
    if file := built_in_files.get(argument.lower()):
        return parse_benchmark(argument.lower(), file.name, file.read_bytes(), True)
    if "/" not in argument and not path.suffix and not path.exists():
        raise InputError(
            f"unknown benchmark {argument!r}",
            f"{suggest_name(argument, built_in_files)} Or give a file.",
        )
    data = read_file(argument)
    if not NAME_PATTERN.fullmatch(path.stem) or path.stem in SWITCH_BENCHMARKS:
        raise InputError(
            f"{path.stem!r} cannot be a benchmark's name",
            "Rename it, with letters, digits, '_', '+' and '-', and not after a default benchmark.",
        )
    if path.suffix.lower() not in (".c", ".sh") and b"#!" not in data[:8]:
        raise InputError(
            f"{argument} is neither a C file nor a script",
            "Name it .c or .sh, or start it with #!.",
        )
    return parse_benchmark(path.stem, argument, data)


def parse_benchmark(name: str, origin: str, data: bytes, is_built_in: bool = False) -> Benchmark:
    text = normalize_source(data)
    if not text.strip() or b"\0" in text:
        raise InputError(f"{origin} {'is not UTF-8 text' if text.strip() else 'is empty'}")
    is_c = origin.lower().endswith(".c")
    if not is_c:
        text = text.lstrip()
        text = text if text.startswith(b"#!") else b"#!/bin/sh\n" + text
    summary, values = _parse_header(origin, text, _C_COMMENTS if is_c else _SHELL_COMMENTS)
    if values["probe"] and not is_built_in:
        raise InputError(f"{origin}: only a built-in benchmark can have a probe")
    if values["packages"] and is_c:
        raise InputError(f"{origin}: only a script can have packages")
    config = _parse_config(origin, values["config"])
    return Benchmark(
        name,
        text,
        is_c,
        is_built_in,
        summary,
        unit=" ".join(values["unit"].split())[:40] or "operation",
        packages=tuple(values["packages"].replace(",", " ").split()),
        config=frozendict(config),
        build=_select_build_options(config),
        memory=_parse_number(origin, "memory", values["memory"], range(65537)),
        cpus=_parse_number(origin, "cpus", values["cpus"], range(1, 65)),
        probe=(ROOTFS_DIRECTORY / "benches" / values["probe"]).read_text()
        if values["probe"]
        else "",
    )


def _parse_header(
    origin: str, text: bytes, comment_pattern: re.Pattern[str]
) -> tuple[str, dict[str, str]]:
    """The header's first description line, and each key's value."""
    header_match = comment_pattern.match(text[:_MAX_HEADER_BYTES].decode(errors="replace"))
    description_lines, values = [], dict.fromkeys(_KEYS, "")
    for raw_line in header_match[0].splitlines() if header_match else ():
        line = _DECORATION.sub("", raw_line)
        raw_key, colon, value = line.partition(":")
        key = raw_key.strip().lower()
        if colon and key in values:
            values[key] = f"{values[key]} {value}".strip()
        elif colon and difflib.get_close_matches(key, _KEYS, 1, cutoff=0.8):
            # Any other text before a colon is part of the description.
            raise InputError(f"{origin}: unknown key {raw_key!r}", suggest_name(key, _KEYS))
        elif line and not line.startswith(_DIRECTIVE_PREFIXES):
            description_lines.append(line)
    return next(iter(description_lines), ""), values


def _parse_config(origin: str, text: str) -> kconfig.Options:
    for assignment in text.split():
        if not re.fullmatch(r"CONFIG_\w+=\S+", assignment, re.ASCII):
            raise InputError(
                f"{origin}: config takes words like CONFIG_NAME=y, not {assignment!r:.80}"
            )
    return kconfig.parse_config("\n".join(text.split()))


def _select_build_options(config: kconfig.Options) -> str:
    """The shared bench.config if it contains all of `config`, or else `config` as a fragment."""
    shared_options = (ROOTFS_DIRECTORY / "bench.config").read_text()
    is_subset = config and config.items() <= kconfig.parse_config(shared_options).items()
    return shared_options if is_subset else kconfig.render_config(config)


def _parse_number(origin: str, key: str, text: str, allowed: range) -> int:
    if text and not (re.fullmatch("[0-9]{1,6}", text) and int(text) in allowed):
        raise InputError(
            f"{origin}: {key} must be a number from {allowed[0]} to {allowed[-1]}, not {text!r:.80}"
        )
    return int(text) if text else allowed[0]
