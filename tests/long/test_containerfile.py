"""The Containerfile's steps, played in a bare Debian root without a container engine.

Two things come from the host: micromamba, in place of its image, and Python, in place of uv's
download.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kxlab.rootfs.apt import find_debian_archive, get_proxy_variables

REPOSITORY_ROOT = Path(__file__).parents[2]
SUITES_BY_IMAGE = {"debian:13": "trixie"}
HOST_PYTHON_MOUNT_POINT = "/opt/host-python"
IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# How this host reaches the package registries.
NETWORK_PATHS = ("/etc/hosts", "/etc/resolv.conf", "/usr/local/share/ca-certificates")
NETWORK_VARIABLES = ("SSL_CERT_FILE", "PIP_CERT")

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("micromamba"), reason="needs root and micromamba"
)


def read_last_stage():
    """Return the instructions of the last stage, as pairs of a keyword and its argument."""
    text = (REPOSITORY_ROOT / "Containerfile").read_text().replace("\\\n", "")
    return re.findall(r"(?m)^([A-Z]+) (.*)$", text[text.rindex("\nFROM ") :])


class BareRoot:
    def __init__(self, directory):
        self.directory, self.work_directory, self.default_command = directory, "/", []
        self.environment = get_proxy_variables() | {
            "HOME": "/root",
            "PATH": f"{IMAGE_PATH}:{HOST_PYTHON_MOUNT_POINT}/bin",
            **{name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ},
        }

    def run_command(self, *command):
        """Run `command` in the root, and return its standard output."""
        # As in a --privileged container, nothing covers /proc, so that a build can mount its own.
        arguments = ["--bind", self.directory, "/", "--dev", "/dev", "--bind", "/proc", "/proc"]
        arguments += ["--die-with-parent", "--chdir", self.work_directory]
        arguments += ["--ro-bind", Path(sys.executable).resolve().parents[1]]
        arguments += [HOST_PYTHON_MOUNT_POINT]
        for path in NETWORK_PATHS:
            arguments += ["--ro-bind-try", path, path]
        completed = subprocess.run(
            [shutil.which("bwrap"), *arguments, *command],
            env=self.environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert completed.returncode == 0, completed.stdout
        return completed.stdout

    def apply_instruction(self, keyword, argument):
        match keyword, argument.split():
            case "FROM", [image]:
                mirror = find_debian_archive().uri
                command = ["mmdebstrap", "--quiet", "--variant=apt", SUITES_BY_IMAGE[image]]
                subprocess.run([*command, self.directory, mirror], check=True)
            case "COPY", ["--from=micromamba", _, destination]:
                shutil.copy(shutil.which("micromamba"), f"{self.directory}{destination}")
            case "COPY", [".", destination]:
                patterns = (REPOSITORY_ROOT / ".dockerignore").read_text().replace("**/", "")
                ignore = shutil.ignore_patterns(*patterns.split())
                destination_path = f"{self.directory}{destination}"
                shutil.copytree(REPOSITORY_ROOT, destination_path, symlinks=True, ignore=ignore)
            case "RUN", _:
                self.run_command("sh", "-c", argument)
            case "ENV", [assignment]:
                name, _, value = assignment.partition("=")
                self.environment[name] = value.replace("$PATH", self.environment["PATH"])
            case "VOLUME", [path]:
                self.run_command("mkdir", "-p", path)
            case "WORKDIR", [path]:
                self.run_command("mkdir", "-p", path)
                self.work_directory = path
            case (("ENTRYPOINT" | "CMD"), _):
                self.default_command += json.loads(argument)
            case _:
                pytest.fail(f"cannot play {keyword} {argument}")


def test_the_image_is_ready_for_a_run(tmp_path):
    root = BareRoot(tmp_path / "root")
    try:
        for keyword, argument in read_last_stage():
            root.apply_instruction(keyword, argument)
        diagnosis = root.run_command(*root.default_command)
    finally:
        shutil.rmtree(root.directory, ignore_errors=True)  # several GB
    assert diagnosis.count("ok    QEMU plugins") == 5
    assert diagnosis.endswith("\nReady.\n")
