import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

SAMPLES = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("samples.py"))))


@pytest.fixture
def samples():
    """The names of samples.py, which pytest's importlib mode does not put on `sys.path`."""
    return SAMPLES


@pytest.fixture(params=SAMPLES.KINDS)
def kind(request):
    """The name of each model class that can be saved."""
    return request.param


@pytest.fixture
def path(tmp_path):
    """The path of a model file that does not exist yet."""
    return tmp_path / "model.json"
