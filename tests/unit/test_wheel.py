"""The wheel includes the data files, which are symbolic links in the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


@pytest.fixture(scope="module", params=["checkout", "sdist"])
def site_directory(request, tmp_path_factory):
    directory, source = tmp_path_factory.mktemp("wheel"), REPOSITORY_ROOT
    if request.param == "sdist":
        run_python("-m", "hatchling", "build", "-t", "sdist", "-d", directory, cwd=REPOSITORY_ROOT)
        subprocess.run(["tar", "xf", *directory.glob("*.tar.gz")], cwd=directory, check=True)
        (source,) = directory.glob("kxlab-*/")
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=source)
    with zipfile.ZipFile(*directory.glob("*.whl")) as wheel:
        wheel.extractall(directory / "site")
    return directory / "site"


def test_every_data_file_is_in_the_wheel(site_directory):
    data = REPOSITORY_ROOT / "harness/kxlab/data"
    expected = {
        Path(directory, name).relative_to(data)
        for directory, _, names in os.walk(data, followlinks=True)
        for name in names
        if "__pycache__" not in directory
    }
    assert {path.parts[0] for path in expected} >= {"arches", "plugin", "rootfs", "packages.txt"}
    assert [path for path in expected if not (site_directory / "kxlab/data" / path).is_file()] == []


def test_the_package_finds_its_bundled_architectures(site_directory):
    code = "from kxlab.config.architecture import get_arch; print(get_arch('sparc').directory)"
    assert (
        run_python("-c", code, cwd=site_directory).strip()
        == f"{site_directory}/kxlab/data/arches/sparc64"
    )


def test_shell_completion():
    variables = {"_KXLAB_COMPLETE": "complete_bash", "COMP_WORDS": "kxlab doc", "COMP_CWORD": "1"}
    command = [Path(sys.executable).with_name("kxlab")]
    assert subprocess.check_output(command, env={**os.environ, **variables}).split() == [b"doctor"]
