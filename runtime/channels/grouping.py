"""How transmits are grouped into sub-apertures."""

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.limits import MAX_APERTURES

MIN_GROUPS = 4


def group_count(transmits: int) -> int:
    """Return how many groups to make of two or more transmits: one each, or else the fewest that are most even."""
    if transmits <= MAX_APERTURES:
        return transmits
    return min(range(MIN_GROUPS, MAX_APERTURES + 1), key=lambda groups: -transmits % groups)


def transmit_groups(transmits: int, groups: int) -> NDArray[np.int64]:
    """Return the group of each transmit. Neighbours share a group, so that tissue moves least within one."""
    return np.arange(transmits) * groups // transmits
