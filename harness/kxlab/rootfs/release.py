"""Buildroot's official release, checked against the checksum in rootfs/buildroot/release.toml."""

import os
from pathlib import Path
lazy import http.client
lazy import urllib.request

import msgspec

from kxlab import process
from kxlab.cache import Cache, compute_sha256
from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.errors import HostError
from kxlab.model.base import Record

URL_VARIABLE = "KXLAB_BUILDROOT_URL"
_IDLE_TIMEOUT = 5  # seconds without data
_MAX_BYTES = 64 << 20
_ALTERNATIVES_HINT = (
    f"Specify a Buildroot directory with --buildroot DIR, or a mirror with {URL_VARIABLE}. "
    "Or use --rootfs busybox, --rootfs debian, --rootfs FILE or the built-in root."
)


class BuildrootRelease(Record, frozen=True):
    version: str
    sha256: str
    url: str  # of the directory that contains the tarball

    @property
    def tarball(self) -> str:
        return f"buildroot-{self.version}.tar.xz"


def load_pinned_release() -> BuildrootRelease:
    text = (ROOTFS_DIRECTORY / "buildroot" / "release.toml").read_bytes()
    return msgspec.toml.decode(text, type=BuildrootRelease)


def fetch_release(release: BuildrootRelease, download_directory: Path, cache: Cache) -> Path:
    """Verify and extract `release`. A tarball in `download_directory` replaces the download."""

    def populate_entry(entry: Path) -> None:
        tarball = download_directory / release.tarball
        with cache.create_scratch_directory() as scratch_directory:
            if not tarball.is_file():
                tarball = scratch_directory / release.tarball
                _download_tarball(release, tarball)
            _extract_tarball(release, tarball, entry)

    return (
        cache.ensure_entry("roots", f"buildroot-{release.sha256[:24]}", populate_entry)
        / "buildroot"
    )


def _download_tarball(release: BuildrootRelease, path: Path) -> None:
    url = f"{(os.environ.get(URL_VARIABLE) or release.url).rstrip('/')}/{release.tarball}"
    try:
        with urllib.request.urlopen(url, timeout=_IDLE_TIMEOUT) as response:
            path.write_bytes(response.read(_MAX_BYTES))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HostError(f"cannot download {url}: {error}", _ALTERNATIVES_HINT) from error


def _extract_tarball(release: BuildrootRelease, tarball: Path, entry: Path) -> None:
    if (actual := compute_sha256(tarball)) != release.sha256:
        raise HostError(
            f"{tarball.name} is not the official release: "
            f"its SHA-256 is {actual}, not {release.sha256}",
            _ALTERNATIVES_HINT,
        )
    (entry / "buildroot").mkdir()
    options = ("--no-same-owner", "--strip-components", "1")
    process.run_command(["bsdtar", "-xf", tarball, *options, "-C", entry / "buildroot"])
