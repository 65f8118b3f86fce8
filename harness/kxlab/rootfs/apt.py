"""A private, unprivileged apt: it uses the host's mirror and proxy, but not the host's state."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from kxlab import process
from kxlab.config.architecture import DATA_DIRECTORY
from kxlab.errors import HostError

MIRROR_VARIABLE = "KXLAB_DEBIAN_MIRROR"
SUITE_VARIABLE = "KXLAB_DEBIAN_SUITE"
_DEFAULT_SUITE = "trixie"  # Debian 13, the first with riscv64

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
# The host's hooks would modify the host's package lists and caches.
_HOOKS = ("APT::Update", "APT::Install", "DPkg::Pre-Invoke", "DPkg::Post-Invoke", "AptCli::Hooks")


@dataclass(frozen=True)
class AptArchive:
    origin: str  # Debian or Ubuntu
    uri: str
    suite: str

    def find_keyring(self) -> Path:
        package = f"{self.origin.lower()}-archive-keyring"
        path = Path("/usr/share/keyrings") / f"{package}.gpg"
        if not path.is_file():
            raise HostError(f"{path} is missing", f"Install {package}.")
        return path


def read_package_list(file_name: str) -> tuple[str, ...]:
    """The host packages in the bundled list `file_name`."""
    lines = (DATA_DIRECTORY / file_name).read_text().splitlines()
    return tuple(line for line in lines if line and not line.startswith("#"))


def get_debian_suite() -> str:
    return os.environ.get(SUITE_VARIABLE) or _DEFAULT_SUITE


def find_debian_archive() -> AptArchive:
    mirrors = [archive.uri for archive in _list_host_archives() if archive.origin == "Debian"]
    uri = os.environ.get(MIRROR_VARIABLE) or next(iter(mirrors), "")
    if not uri:
        raise HostError(
            "apt on this machine has no Debian mirror configured",
            f"Set {MIRROR_VARIABLE} to the URL of one. On Debian, `apt-get update` is enough.",
        )
    return AptArchive("Debian", uri, get_debian_suite())


def find_host_archive() -> AptArchive:
    """The archive of the host's release, whose sources match its compilers, or else Debian's."""
    release = platform.freedesktop_os_release()
    suite = release.get("UBUNTU_CODENAME") or release.get("VERSION_CODENAME")
    return (
        next((a for a in _list_host_archives() if a.suite == suite), None) or find_debian_archive()
    )


def extract_errors(completed: process.CompletedProcess) -> str:
    """The last error lines of `completed.stderr`, without warnings and notices."""
    errors = [line for line in completed.stderr.splitlines() if not line.startswith(("W:", "N:"))]
    return "\n".join(errors[-10:])


def get_proxy_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}


class AptClient:
    """Downloads packages into `directory`: source packages if `architecture` is empty."""

    def __init__(self, directory: Path, archive: AptArchive, architecture: str = "") -> None:
        self.directory = directory
        source_type, target = ("deb", "Packages") if architecture else ("deb-src", "Sources")
        (directory / "sources.list").write_text(
            f"{source_type} [signed-by={archive.find_keyring()} target={target}] "
            f"{archive.uri} {archive.suite} main\n"
        )
        for name in ("lists/partial", "archives/partial", "empty"):
            (directory / name).mkdir(parents=True)
        (directory / "status").touch()
        (directory / "apt.conf").write_text(_format_config(directory, architecture))
        if (completed := self.run_apt_get("update", "--error-on=any")).status:
            raise HostError(
                f"apt cannot read {archive.origin} {archive.suite}: {extract_errors(completed)}",
                "Check the network and apt's mirror. --rootfs builtin and --rootfs FILE need none.",
            )

    def run_apt_get(self, *arguments: str) -> process.CompletedProcess:
        argv = ["apt-get", "-qq", "-c", "apt.conf", *arguments]
        return process.run_command(argv, cwd=self.directory, env=get_proxy_variables(), check=False)


def _format_config(directory: Path, architecture: str) -> str:
    options = {
        "Dir::State": directory,
        "Dir::State::lists": directory / "lists",
        "Dir::State::status": directory / "status",
        "Dir::Cache": directory,
        "Dir::Cache::archives": directory / "archives",
        "Dir::Cache::pkgcache": directory / "pkgcache.bin",
        "Dir::Log": directory,
        "Dir::Etc::sourcelist": directory / "sources.list",
        "Dir::Etc::sourceparts": directory / "empty",
        "Dir::Etc::preferences": directory / "preferences",
        "Dir::Etc::preferencesparts": directory / "empty",
        "APT::Install-Recommends": "false",
        "APT::Install-Suggests": "false",
        "APT::Cmd::Pattern-Only": "true",  # or "g++" would be a regular expression
        "Acquire::http::Timeout": 15,
        "Acquire::Retries": 1,
    }
    cleared_options = [*_HOOKS, "APT::Default-Release"]
    if architecture:
        cleared_options.append("APT::Architectures")
        options |= {"APT::Architecture": architecture, "APT::Architectures::": architecture}
    lines = [f"#clear {name};" for name in cleared_options]
    return "\n".join([*lines, *(f'{name} "{value}";' for name, value in options.items()), ""])


def _list_host_archives() -> list[AptArchive]:
    listing = process.run_command(
        ["apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI) $(CODENAME)"]
    )
    rows = [line.split() for line in listing.text.splitlines()]
    return [AptArchive(*row) for row in rows if len(row) == 3 and row[0] in ("Debian", "Ubuntu")]
