import os

import pytest

from support.github import READ_TOKEN, FakeGitHub


@pytest.fixture
def github(tmp_path, monkeypatch):
    """Yield a FakeGitHub, with the environment variables of any real CI system removed."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "GITLAB_", "CI_")):
            monkeypatch.delenv(name)
    fake_github = FakeGitHub(tmp_path / "origin")
    for name, value in {**fake_github.env, "GITHUB_TOKEN": READ_TOKEN, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    yield fake_github
    fake_github.close()
