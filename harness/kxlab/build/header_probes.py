"""Compiles small probes against a prepared build, without modifying it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kxlab import process
from kxlab.build import inputs, logs
from kxlab.build.builder import Builder
from kxlab.build.host_failure import check_host_failure
from kxlab.build.kernel_build import KernelBuild
from kxlab.config.architecture import Arch
from kxlab.errors import HostError
from kxlab.model.change import Hunk
from kxlab.model.records import Diagnostic
from kxlab.source.kbuild import makefiles

# `make prepare` compiles this with the flags of ordinary kernel code.
_REFERENCE_OBJECT = "scripts/mod/empty.o"
_EXPORT_PATTERN = r"EXPORT_\w*SYMBOL\w*\(\s*"


@dataclass(frozen=True)
class ProbeFailure:
    errors: tuple[Diagnostic, ...]
    text: str
    replay: str


def get_include_name(path: str, arch: Arch) -> str:
    """The name of `path` in a module's `#include <...>`, or "" if it is not a public header."""
    match = re.fullmatch(rf"(?:arch/{arch.kernel.source}/)?include/([\w./+-]+\.h)", path)
    return match[1] if match else ""


def _compile_probe(
    kernel: KernelBuild, builder: Builder, text: str, options: str
) -> ProbeFailure | str:
    """Compile the C source `text` with the shell fragment `options`. Returns stdout on success."""
    compile_command = inputs.read_compile_command(
        kernel.output_directory, _REFERENCE_OBJECT
    ).rpartition(" ")[0]
    if not compile_command:
        raise HostError(
            f"cannot read the compile command of {_REFERENCE_OBJECT}, so headers were not checked",
            f"The build is in {kernel.output_directory}.",
        )
    script = f"o=$(mktemp); trap 'rm $o' EXIT; printf %s {shlex.quote(text)} | "
    script += f"{compile_command} -x c - {options}"
    argv = builder.create_read_only_sandbox(kernel).wrap_command(["sh", "-c", script])
    completed = process.run_command(argv, check=False, timeout=300)
    if not completed.status:
        return completed.text
    with builder.cache.create_scratch_directory() as directory:
        check_host_failure(completed.stderr, directory)
    output = completed.stderr.replace(f"{kernel.metadata.source_mount_point}/", "")
    return ProbeFailure(
        tuple(logs.parse_errors(output)), output[-20_000:], shlex.join(map(str, argv))
    )


def _format_module_includes(names: Sequence[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in ("linux/module.h", *names))


def check_headers(
    base: KernelBuild, patched: KernelBuild, builder: Builder, names: Sequence[str]
) -> Iterator[ProbeFailure]:
    """A failure for each header in `names` that a module can include only on `base`."""
    for name in names:
        probe = _format_module_includes([name]), "-DMODULE -fsyntax-only"
        patched_result = _compile_probe(patched, builder, *probe)
        if isinstance(patched_result, ProbeFailure) and not isinstance(
            _compile_probe(base, builder, *probe), ProbeFailure
        ):
            prefix = f"<{name}> no longer compiles in module code: "
            yield _prefix_errors(patched_result, prefix)


def check_exports(
    patched: KernelBuild, builder: Builder, hunks: Sequence[Hunk]
) -> Iterator[ProbeFailure]:
    """A failure for each exported function that became inline and uses an unexported symbol."""

    def find_exports(sign: str) -> set[str]:
        text = "\n".join(line for hunk in hunks for _, line in hunk.get_changed_lines(sign))
        return set(re.findall(rf"{_EXPORT_PATTERN}(\w+)", text))

    for function in sorted(find_exports("-") - find_exports("+")):
        for hunk in hunks:
            name = get_include_name(hunk.path, patched.configuration.arch)
            added_text = "\n".join(line for _, line in hunk.get_changed_lines("+"))
            if not name or not re.search(rf"inline[^;(]*\b{function}\(", added_text):
                continue
            text = f"{_format_module_includes([name])}void *kxlab_probe = {function};\n"
            nm = shlex.quote(str(patched.configuration.toolchain.nm))
            output = _compile_probe(patched, builder, text, f'-DMODULE -c -o "$o" && {nm} -uj "$o"')
            if isinstance(output, str) and (
                unexported := _find_unexported_symbols(patched, builder, output.split())
            ):
                message = (
                    f"{function} is now inline, and modules cannot link to {', '.join(unexported)}"
                )
                yield ProbeFailure((Diagnostic(message, message),), message, "")


def merge_failures(failures: Sequence[ProbeFailure]) -> ProbeFailure:
    """Each error once, although every header that includes a broken one repeats it."""
    errors: dict[object, Diagnostic] = {}
    for failure in failures:
        for error in failure.errors:
            errors.setdefault(error.site, error)
    text = "\n".join(failure.text for failure in failures)
    return ProbeFailure(tuple(errors.values()), text, failures[0].replay)


def _find_unexported_symbols(
    kernel: KernelBuild, builder: Builder, symbols: list[str]
) -> list[str]:
    # Static calls and tracepoints are exported by macros that add these prefixes themselves.
    required_symbols = [
        symbol
        for symbol in symbols
        if re.fullmatch(r"(?!__SC[KT]__|__tracepoint_|__x86_|_GLOBAL_)\w+", symbol)
    ]
    if not required_symbols:
        return []
    pattern = rf"{_EXPORT_PATTERN}({'|'.join(required_symbols)})\b"
    command = ["grep", "-roE", "--include=*.[chS]", pattern, "."]
    sandbox = builder.create_read_only_sandbox(kernel)
    grep_output = process.run_command(
        sandbox.wrap_command(["env", "-C", sandbox.source_mount_point, *command]), check=False
    ).text
    matches = re.findall(rf"(?m)^\./(.*?):{pattern}", grep_output)
    exported_symbols = {
        name for path, name in matches if not makefiles.is_foreign(path, kernel.configuration.arch)
    }
    return sorted(set(required_symbols) - exported_symbols)


def _prefix_errors(failure: ProbeFailure, prefix: str) -> ProbeFailure:
    errors = tuple(replace(error, message=prefix + error.message) for error in failure.errors)
    return ProbeFailure(errors, failure.text, failure.replay)
