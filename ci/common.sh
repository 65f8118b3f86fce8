# shellcheck shell=bash
# Variables and functions that the scripts in this directory share.

# shellcheck disable=SC2034  # used by the scripts that source this file
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
tools_directory=${XDG_CACHE_HOME:-$HOME/.cache}/kxlab/tools
PATH=$PATH:$tools_directory/bin

# The oldest GCC that builds the host's C, as in harness/kxlab/build/toolchain.py.
gcc_version=16

has_command() { command -v "$1" >/dev/null; }
has_tools() { has_command uv && has_command just; }

# Whether PATH has GCC $gcc_version or later, named gcc or gcc-$gcc_version.
has_host_compiler() {
    local name version
    for name in gcc "gcc-$gcc_version"; do
        version=$(has_command "$name" && "$name" -dumpfullversion 2>/dev/null) || continue
        [[ $version =~ ^[0-9]+ ]] && ((BASH_REMATCH[0] >= gcc_version)) && return 0
    done
    return 1
}

# Print each argument as a line, and exit with kxlab's status for a host error.
die() {
    printf '%s\n' "$@" >&2
    exit 3
}
