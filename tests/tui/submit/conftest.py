import pytest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The folder that the cockpit was started in."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder
