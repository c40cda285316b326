from pathlib import Path

import numpy as np
import pytest

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def raw_data():
    """The directory of real, unprocessed CSV files, which is not part of the repository."""
    if not (SHARED_DATA_DIRECTORY / "raw").is_dir():
        pytest.skip("requires ../shared/data")
    return SHARED_DATA_DIRECTORY / "raw"
