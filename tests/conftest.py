import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support import make_frame

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def frame():
    return make_frame()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which the library, in this process or a child, puts its scratch files."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
