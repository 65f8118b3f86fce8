"""kxlab.toml: a kernel repository's budgets, targets and default options.

The file is part of a tree, which may be untrusted, so it names no program and no host path.
"""

import re
import tomllib
from collections.abc import Collection, Iterator
from typing import Annotated, Any, get_args, get_origin

import msgspec

from kxlab.config.path_catalog import list_path_names
from kxlab.errors import InputError, suggest_name
from kxlab.model.base import Record
from kxlab.model.measures import SWITCH_BENCHMARKS, CacheGeometry
from kxlab.model.policy import DEFAULT_BUDGETS, Budget, Metric
from kxlab.model.spec import TargetSpec
from kxlab.user_text import decode_user_text

FILE_NAME = "kxlab.toml"
MAX_BYTES = 256 * 1024


class Settings(Record, frozen=True):
    """Architectures are as the file spells them, in `arch`, `budgets` and `targets` alike."""

    budgets: tuple[Budget, ...] = DEFAULT_BUDGETS
    require_coverage: bool = False
    allmodconfig: bool = True  # False: `compile` builds only the targets' own configs
    arch: tuple[str, ...] = ()
    cc: tuple[str, ...] = ()
    profile: tuple[str, ...] = ()
    append: tuple[str, ...] = ()
    rootfs: str = ""
    runner: str = ""
    icache: CacheGeometry = CacheGeometry()
    targets: tuple[TargetSpec, ...] = ()
    checks: tuple[str, ...] = ()
    skipped_checks: tuple[str, ...] = ()
    acceptances: frozendict[str, str] = frozendict()  # reasons by key


def _create_constraint(pattern: str, description: str) -> msgspec.Meta:
    """The constraint that a whole string matches `pattern`. Errors quote `description`."""
    return msgspec.Meta(pattern=rf"(?a)\A(?:{pattern})\Z", description=description)


_NAME_PATTERN = r"\w[\w-]{0,63}"
_PATH_COMPONENT_PATTERN = r"\w[\w.+-]*"
_Name = Annotated[
    str, _create_constraint(_NAME_PATTERN, "a name of ASCII letters, digits, '_' and '-'")
]
_Compiler = Annotated[
    str,
    _create_constraint(
        r"(gcc|clang|llvm)(-\d+)?", "gcc, clang or llvm, with an optional version as in gcc-12"
    ),
]
_Profile = Annotated[
    str,
    _create_constraint(
        rf"{_NAME_PATTERN}(\+{_NAME_PATTERN})*", "profile names joined by '+', as in lean+size"
    ),
]
_KernelParameters = Annotated[
    str, _create_constraint(r"[ -~]*", "kernel parameters in ASCII, on one line")
]
_RootfsName = Annotated[
    str,
    _create_constraint(
        _NAME_PATTERN, "the name of a built-in userland (give a file with --rootfs)"
    ),
]
_Runner = Annotated[str, _create_constraint("qemu|virtme-ng", "qemu or virtme-ng")]
_Defconfig = Annotated[
    str,
    _create_constraint(
        rf"({_PATH_COMPONENT_PATTERN}/)*({_PATH_COMPONENT_PATTERN})?defconfig|(tiny|allno|allyes|allmod)config",
        "a make target such as defconfig or acme_defconfig",
    ),
]
_TreePath = Annotated[
    str,
    _create_constraint(
        rf"({_PATH_COMPONENT_PATTERN}/)*{_PATH_COMPONENT_PATTERN}",
        "a path inside the tree, such as configs/a.config",
    ),
]
_FunctionName = Annotated[
    str, _create_constraint(r"[A-Za-z_]\w*", "a function's name, without a suffix such as .isra.0")
]
_Reason = Annotated[str, _create_constraint(r"\s*\S.*", "a reason")]
_Boolean = Annotated[bool, msgspec.Meta(description="true or false")]
_Table = Annotated[dict[str, Any], msgspec.Meta(description="a table")]
_TargetTables = Annotated[
    list[dict[str, Any]], msgspec.Meta(description="tables with double brackets, [[target]]")
]


class _OptionKeys(msgspec.Struct):
    """The keys above the first table."""

    arch: tuple[_Name, ...] = ()
    cc: tuple[_Compiler, ...] = ()
    profile: tuple[_Profile, ...] = ()
    append: tuple[_KernelParameters, ...] = ()
    rootfs: _RootfsName = ""
    runner: _Runner = ""
    icache: Any = None  # validated by `parse_geometry`
    require_coverage: _Boolean = False
    allmodconfig: _Boolean = True
    check: tuple[_Name, ...] = ()
    skip: tuple[_Name, ...] = ()


class _RootTable(_OptionKeys):
    budget: _Table = {}
    target: _TargetTables = []
    accept: _Table = {}


class _TargetTable(msgspec.Struct):
    name: _Name = ""
    arch: _Name = ""
    cc: _Compiler = "gcc"
    profile: _Profile = ""
    defconfig: _Defconfig = ""
    fragments: tuple[_TreePath, ...] = ()
    boot: _Boolean = True


_METRICS = [metric.value for metric in Metric]
_BENCHMARK_KEY_PREFIX = f"{Metric.INSTRUCTIONS}."
_QUOTING_HINT = 'Beside `instructions`, quote the key of one path: "instructions.open" = 10.'
_UNITS = {"": 1, "b": 1, "bytes": 1, "kib": 1 << 10, "mib": 1 << 20, "kb": 10**3, "mb": 10**6}


def parse_settings(data: bytes | None, origin: str = FILE_NAME) -> Settings:
    """The settings in a file's bytes, or the defaults for None. `origin` names it in errors."""
    if data is None:
        return Settings()
    if len(data) > MAX_BYTES:
        raise InputError(f"{origin} is larger than {MAX_BYTES // 1024} KiB")
    try:
        return _convert_settings(_convert_table(tomllib.loads(decode_user_text(data)), _RootTable))
    except UnicodeError:
        raise InputError(f"{origin} is not UTF-8", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        hint = _QUOTING_HINT if re.search(rb"(?m)^\s*instructions\.", data) else ""
        raise InputError(f"{origin} is not valid TOML: {error}", hint) from None
    except InputError as error:
        raise InputError(f"{origin}: {error}", error.hint) from None


def _convert_table[T: msgspec.Struct](table: _Table, schema: type[T], prefix: str = "") -> T:
    """`table` as a `schema`. `prefix` is its path in the file, with a final dot.

    Each key is converted separately, because msgspec's own errors omit the value.
    """
    field_types = {field.name: field.type for field in msgspec.structs.fields(schema)}
    _check_keys(table, field_types, prefix)
    return schema(
        **{key: _convert_value(table[key], field_types[key], prefix + key) for key in table}
    )


def _convert_value(value: object, value_type: Any, key: str) -> Any:
    """`value` as a `value_type`. For a tuple, a value that is not a list is a list of one."""
    if get_origin(value_type) is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_convert_value(item, get_args(value_type)[0], key) for item in items)
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError:
        _, constraint = get_args(value_type)
        raise InputError(f"{key} must be {constraint.description}, not {value!r:.80}") from None


def _check_keys(table: _Table, known_keys: Collection[str], prefix: str) -> None:
    for key in table:
        if key not in known_keys:
            hint = suggest_name(key, known_keys)
            if key in _METRICS:
                hint = f"It belongs under [budget]. {hint}"
            elif key in _OptionKeys.__struct_fields__:
                hint = f"It belongs above the first table. {hint}"
            raise InputError(f"unknown key {prefix + key!r}", hint)


def _convert_settings(root: _RootTable) -> Settings:
    return Settings(
        budgets=(*DEFAULT_BUDGETS, *_parse_budgets(root.budget, "budget")),
        require_coverage=root.require_coverage,
        allmodconfig=root.allmodconfig,
        arch=root.arch,
        cc=root.cc,
        profile=root.profile,
        append=root.append,
        rootfs=root.rootfs,
        runner=root.runner,
        icache=CacheGeometry() if root.icache is None else parse_geometry(root.icache, "icache"),
        targets=_parse_targets(root.target),
        checks=root.check,
        skipped_checks=root.skip,
        acceptances=frozendict(
            (key, _convert_value(reason, _Reason, f"accept.{key}"))
            for key, reason in root.accept.items()
        ),
    )


def parse_geometry(value: object, origin: str) -> CacheGeometry:
    """Parse `value` as SIZE:WAYS:LINE, as in 32K:8:64. `origin` names it in errors."""
    pattern = r"(\d{1,7})\s*(?:(k|m)(?:i?b)?)?\s*[:,]\s*(\d{1,2})\s*[:,]\s*(\d{1,3})"
    if not (match := re.fullmatch(pattern, str(value).strip().lower(), re.ASCII)):
        raise InputError(f"{origin} must be SIZE:WAYS:LINE, as in 32K:8:64, not {value!r:.80}")
    size = int(match[1]) << {"k": 10, "m": 20}.get(match[2], 0)
    ways, line_size = int(match[3]), int(match[4])
    if not (1 <= ways <= 32 and line_size in (16, 32, 64, 128, 256) and size <= 4 << 20):
        raise InputError(
            f"{origin} takes at most 4M, 1 to 32 ways, and lines of 16, 32, 64, 128 or 256 bytes"
        )
    set_count, remainder = divmod(size, ways * line_size)
    if remainder or set_count.bit_count() != 1:
        raise InputError(f"{origin}: the set count, SIZE / WAYS / LINE, must be a power of two")
    return CacheGeometry(size, ways, line_size)


def _parse_budgets(table: _Table, table_path: str, arch: str = "") -> Iterator[Budget]:
    """The budgets in the order of their keys."""
    metric_keys = {k: v for k, v in table.items() if not k.startswith(_BENCHMARK_KEY_PREFIX)}
    _check_keys(metric_keys, _METRICS if arch else [*_METRICS, "arch"], f"{table_path}.")
    for key, value in table.items():
        path = f"{table_path}.{key}"
        if key == "arch":
            for name, arch_value in _convert_value(value, _Table, path).items():
                arch_path = f"{path}.{name}"
                arch_table = _convert_value(arch_value, _Table, arch_path)
                yield from _parse_budgets(arch_table, arch_path, _convert_value(name, _Name, path))
        elif key == Metric.FUNCTION:
            for name, amount in _convert_value(value, _Table, path).items():
                function = _convert_value(name, _FunctionName, path)
                limit, percent = _parse_limit(amount, f"{path}.{name}", Metric.FUNCTION)
                yield Budget(Metric.FUNCTION, limit, percent, arch, function)
        elif key not in metric_keys:
            name = key.removeprefix(_BENCHMARK_KEY_PREFIX)
            yield _parse_benchmark_budget(name, value, table_path, arch)
        elif key == Metric.INSTRUCTIONS and isinstance(value, dict):
            for name, amount in value.items():
                yield _parse_benchmark_budget(name, amount, table_path, arch)
        else:
            yield Budget(Metric(key), *_parse_limit(value, path, Metric(key)), arch)


def _parse_benchmark_budget(name: str, value: object, table_path: str, arch: str) -> Budget:
    key = f"{table_path}.{_BENCHMARK_KEY_PREFIX}{name}"
    names = (*SWITCH_BENCHMARKS, *list_path_names())
    if name not in names:
        raise InputError(f"unknown path in {key!r}", suggest_name(name, names))
    limit, percent = _parse_limit(value, key, Metric.INSTRUCTIONS)
    return Budget(Metric.INSTRUCTIONS, limit, percent, arch, benchmark=name)


def _parse_limit(value: object, key: str, metric: Metric) -> tuple[float, bool]:
    """A budget's number, and whether it is a percentage."""
    is_count = metric is Metric.INSTRUCTIONS
    units = {"": 1} if is_count else _UNITS
    match = re.fullmatch(r"\+?(\d{1,15}(?:\.\d+)?)\s*(%|[a-z]*)", str(value).strip().lower())
    if match and match[2] == "%":
        return float(match[1]), True
    if match and match[2] in units:
        limit = float(match[1]) * units[match[2]]
        # A fractional byte count is probably a percentage without its "%".
        if is_count or units[match[2]] > 1 or limit.is_integer():
            return limit, False
    expected = "a count or a percentage" if is_count else "whole bytes or a percentage"
    examples = '10 or "2%"' if is_count else '512, "4 KiB" or "0.5%"'
    raise InputError(
        f"{key} must be {expected}, zero or more, not {value!r:.80}", f"Write it as in {examples}."
    )


def _parse_targets(tables: _TargetTables) -> tuple[TargetSpec, ...]:
    targets: dict[str, TargetSpec] = {}
    for target_number, table in enumerate(tables, 1):
        target = _parse_target(table, f"target[{target_number}].")
        if target.id in targets:
            raise InputError(f"two targets have the id {target.id}", "Give each its own name.")
        targets[target.id] = target
    return tuple(targets.values())


def _parse_target(table: _Table, prefix: str) -> TargetSpec:
    target = _convert_table(table, _TargetTable, prefix)
    if not target.arch:
        raise InputError(f"{prefix}arch is missing")
    if not target.name and (target.defconfig or target.fragments or not target.boot):
        raise InputError(
            f"{prefix}name is missing",
            "A target with a defconfig, fragments or `boot = false` needs a name for its id.",
        )
    if not target.profile:
        # A lean profile on top of a vendor's defconfig would size a kernel that nobody ships.
        target.profile = "defconfig" if target.defconfig else "lean"
    return TargetSpec(**msgspec.structs.asdict(target))
