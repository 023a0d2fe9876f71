"""The role and unit of each graph output, and how closely two engines must agree on it."""

from enum import Enum, auto
from typing import NamedTuple

POWER = "power"  # Every graph outputs the frame's mean power, which is non-finite if any sample is.


class Role(Enum):
    """The purpose of a graph output."""

    IMAGE = auto()  # what users look at; a reduced precision's budget applies to it
    SAMPLES = auto()  # a frame like the input, with I and Q along its last axis
    INPUT = auto()  # the network's own input, where the graph computes that; no update changes it
    UNCERTAINTY = auto()
    READING = auto()  # a measurement of the frame or of the network


class Measure(Enum):
    """How a difference is normalised. Each value is the text that follows the number in a message."""

    ABSOLUTE = ""
    OF_FULL_SCALE = "of full scale"
    OF_ITSELF = "of itself"


class Tolerance(NamedTuple):
    """The limits on the mean and the worst difference between two engines."""

    mean: float
    worst: float


class Output(NamedTuple):
    """The description of one graph output, with its tolerances for FP32 and for reduced precision."""

    role: Role
    unit: str
    measure: Measure = Measure.OF_FULL_SCALE
    single_precision: Tolerance = Tolerance(1e-3, 1e-2)
    reduced_precision: Tolerance = Tolerance(0.02, 0.2)

    @property
    def difference_unit(self) -> str:
        """The unit in which a difference between two engines is stated."""
        return self.measure.value or self.unit


def in_decibels(role: Role) -> Output:
    """Return the description of an output that is a level or a ratio in dB."""
    return Output(role, "dB", Measure.ABSOLUTE, Tolerance(0.02, 0.2), Tolerance(0.1, 1.0))
