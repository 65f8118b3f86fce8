import pytest

from kxlab.cache import Cache
from kxlab.context.host_resources import open_host_resources
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import run_request
from support import mini


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KXLAB_CACHE_GB", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tree(tmp_path):
    return mini.create_repository(tmp_path / "linux")


@pytest.fixture
def host():
    with Cache() as cache, open_host_resources(cache) as host_resources:
        yield host_resources


@pytest.fixture
def run_pipeline(tmp_path):
    """Runs the pipeline in this process, on `changes` as uncommitted edits to a git tree."""

    def run_on_changes(tree, changes=None, **options):
        mini.edit_files(tree, changes or {})
        options = {"base": "HEAD", "out": str(tmp_path / "out")} | options
        with Cache() as cache:
            return run_request(Request(tree=str(tree), **options), cache, lambda _: None)

    return run_on_changes
