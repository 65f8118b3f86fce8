import pytest

from kxlab.cache import Cache
from kxlab.model.base import Sides
from kxlab.source.store import REGULAR, File, SourceStore


@pytest.fixture
def source_store(tmp_path):
    with Cache(tmp_path / "cache") as cache:
        yield SourceStore(cache)


@pytest.fixture
def create_sources(source_store):
    """Creates base from `files` and patched from `changes`, in which None deletes a file."""

    def convert_to_file(text):
        return File(REGULAR, text.encode()) if isinstance(text, str) else text

    def import_sides(files, changes=None):
        base = source_store.import_files(
            files, lambda paths: [convert_to_file(files[path]) for path in paths]
        )
        changed_files = {path: convert_to_file(text) for path, text in (changes or {}).items()}
        return Sides(base, source_store.derive_source(base, changed_files))

    return import_sides
