"""A limits file that cannot mean what it says is refused with the cause."""

import pytest

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.mux.limits import read_limits


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("weak_db = -30", "weak_db is -30, which is under dead_db, -20"),
        ("dead_db = -3", "weak_db is -5, which is under dead_db, -3"),
        ("unusable_snr_db = 40", "degraded_snr_db is 34, which is under unusable_snr_db, 40"),
        ("weak_db = 0.5", "weak_db is 0.5.*in dB"),
        ("live_receivers = 50", "not a count or a percentage"),
    ],
)
def test_wrong_limits_name_their_fault(tmp_path, text, message):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(UsctError, match=message):
        read_limits(tmp_path / "limits.toml")
