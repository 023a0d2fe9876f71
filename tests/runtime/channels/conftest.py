import numpy as np
import pytest

from tests.support import echoes


@pytest.fixture(scope="session")
def tissue():
    """The plain form of three plane waves into speckle with two wires."""
    return echoes.tissue()


@pytest.fixture
def saved(tmp_path):
    """`saved(arrays, **changes)` writes an .npz file, without the keys that are changed to None."""

    def save(arrays, name="scan.npz", **changes):
        np.savez(tmp_path / name, **{key: value for key, value in (arrays | changes).items() if value is not None})
        return tmp_path / name

    return save
