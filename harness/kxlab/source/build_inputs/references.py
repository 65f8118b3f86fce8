"""Extracts the paths that a source file, Kconfig file, config file or script refers to."""

import posixpath
import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache

from kxlab.model.base import Record
from kxlab.source.kbuild.kconfig import parse_statements


class ReferenceKind(Enum):
    FILE = auto()
    INCLUDE = auto()  # looked up in the include search path
    MAKEFILE = auto()  # the operand of make's `include`
    KCONFIG = auto()  # the operand of Kconfig's `source`
    MAKE_WORD = auto()  # a file, a subdirectory, or a target that is built from a source file
    DATA_DIRECTORY = auto()  # a directory that a command may read recursively
    INCLUDE_DIRECTORY = auto()  # the operand of -I
    SOURCE_SUFFIX = auto()  # the suffix of a global pattern rule's prerequisite


class Reference(Record, frozen=True, array_like=True):
    """`referrer` names `pattern`, a glob that is relative to one of `directories`."""

    referrer: str
    kind: ReferenceKind
    pattern: str
    directories: tuple[str, ...] = ()
    has_unknown_prefix: bool = False  # a leading variable was removed from `pattern`


# Valid for both `re` and `grep -P`. The second alternative is for `#include MACRO`.
INCLUDE_PATTERN = (
    r"""(?:#[ \t]*include(?:_next)?|__has_include\(|\.incbin|\.include|/include/|/incbin/\()"""
    r"""[ \t]*\\?["<]([^"<>\s\\]+)"""
    r"""|#[ \t]*define[ \t]+\w+[ \t]+["<]([\w./-]+\.\w+)[">]"""
)
SOURCE_ROOT_VARIABLES = ("srctree", "abs_srctree", "srcroot", "top_srcdir")

_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".pl", ".pm", ".awk", ".sed")
_SCRIPT_VARIABLE = r"\$(?:\{[^{}\s]*\}|\([^()]*\)|\w+)"
_SCRIPT_PATH = re.compile(rf"(?<![\w.*+-])(?:({_SCRIPT_VARIABLE})\"?/)?([\w./*+-]+)")
_OUTPUT_REDIRECTION = re.compile(r">>?[ \t]*[^\s;|&]+")


@cache
def get_ancestors(path: str) -> tuple[str, ...]:
    """The directories that contain `path`, innermost first. The source root is ""."""
    ancestors = []
    while path:
        path = posixpath.dirname(path).lstrip("/")
        ancestors.append(path)
    return tuple(ancestors)


def is_kconfig(path: str) -> bool:
    return posixpath.basename(path).startswith("Kconfig")


def is_config(path: str) -> bool:
    return path.endswith(("defconfig", ".config", "kxlab.toml")) or "configs/" in path


def is_script(path: str) -> bool:
    return path.endswith(_SCRIPT_SUFFIXES)


def remove_output_redirections(text: str) -> str:
    return _OUTPUT_REDIRECTION.sub(" ", text)


def parse_includes(path: str, text: str) -> Iterator[Reference]:
    """References of the C preprocessor, the assembler and the device tree compiler."""
    for operand, macro_value in re.findall(INCLUDE_PATTERN, text):
        yield Reference(path, ReferenceKind.INCLUDE, operand or macro_value)
        if operand.startswith("asm/"):
            # kbuild generates a wrapper for a header that the architecture lacks.
            yield Reference(path, ReferenceKind.INCLUDE, operand.replace("asm", "asm-generic", 1))


def parse_kconfig(path: str, text: str) -> Iterator[Reference]:
    directories = ("", posixpath.dirname(path))
    for _, keyword, operands in parse_statements(text):
        if keyword in ("source", "osource", "rsource", "orsource"):
            pattern = re.sub(r"\$\(\w+\)", "*", operands.partition(" ")[0].strip("\"'"))
            yield Reference(path, ReferenceKind.KCONFIG, pattern, directories)
        elif keyword == "default":
            yield from parse_config(path, operands)
        for operand in re.findall(r"\$\(srctree\)/([\w./+-]+)", f"{keyword} {operands}"):
            yield Reference(path, ReferenceKind.FILE, operand, ("",))


def parse_config(path: str, text: str) -> Iterator[Reference]:
    """String values, such as CONFIG_INITRAMFS_SOURCE or a target's `fragments` in kxlab.toml."""
    for line in text.splitlines():
        if line.lstrip().startswith("#"):
            continue
        for _, value in re.findall(r"""(["'])(.+?)\1""", line):
            for word in value.split():
                if word.endswith("config"):
                    yield Reference(path, ReferenceKind.FILE, word, ("", "arch/*/configs"))
                elif "." in word or "/" in word or "fragments" in line:
                    yield Reference(path, ReferenceKind.FILE, word, ("",))
                if word.endswith((".h", ".S")):  # for `#include CONFIG_NAME`
                    yield Reference(path, ReferenceKind.INCLUDE, word)
                if "INITRAMFS_SOURCE" in line or "FIRMWARE_DIR" in line:
                    yield Reference(path, ReferenceKind.DATA_DIRECTORY, word, ("",))


def parse_rust(path: str, text: str) -> Iterator[Reference]:
    directories = (posixpath.dirname(path), path.removesuffix(".rs"))
    for module in re.findall(r"\bmod\s+(?:r#)?(\w+)\s*;", text):
        yield Reference(path, ReferenceKind.FILE, f"{module}.rs", directories)
        yield Reference(path, ReferenceKind.FILE, f"{module}/mod.rs", directories)
    for operand in re.findall(r'(?:include\w*!\(|path\s*=)\s*"([^"]+)"', text):
        yield Reference(path, ReferenceKind.FILE, operand, directories)


def parse_script(path: str, text: str) -> Iterator[Reference]:
    directory = posixpath.dirname(path)
    code = remove_output_redirections(re.sub(r"(?m)^\s*#.*", "", text))
    for variable, word in set(_SCRIPT_PATH.findall(code)):
        # Regular expressions and prose resemble paths, so a suffix or a variable is required.
        has_suffix = re.search(r"[\w*]\.\w+$", word)
        if not (has_suffix or (variable and re.fullmatch(r"[\w/-]*\w", word))):
            continue
        if "*" in word and ("/" not in word or not re.match(r"[\w.-]+/", word)) and not variable:
            continue
        if variable.strip("${}()") in SOURCE_ROOT_VARIABLES:
            yield Reference(path, ReferenceKind.FILE, word, ("",))
            continue
        word = word.removeprefix("./").lstrip("/")
        directories = get_ancestors(path) if re.fullmatch(r"\w[^*]*/[^*]*", word) else (directory,)
        yield Reference(path, ReferenceKind.FILE, word, directories, bool(variable))
    if path.endswith(".py"):
        for statement in re.findall(r"(?m)^\s*(?:from|import)\s+([\w., ]+)", code):
            yield from _resolve_python_import(path, statement)


def _resolve_python_import(path: str, statement: str) -> Iterator[Reference]:
    directories = get_ancestors(path)[:-1] or ("",)
    package, _, names = statement.rpartition(" import ")
    for name in ("", *re.findall(r"[\w.]+", names)):
        module = f"{package}.{name}".strip(". ").replace(".", "/")
        if module:
            yield Reference(path, ReferenceKind.FILE, f"{module}.py", directories)
            yield Reference(path, ReferenceKind.FILE, f"{module}/__init__.py", directories)
