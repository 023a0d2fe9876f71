"""Errors that a user can fix. Each message says what was received, what was expected and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.faults import Code, Fault


class UsctError(Exception):
    """The work cannot start or go on. Commands exit with status 2."""


class CheckError(UsctError):
    """A check ran and failed. Commands exit with status 1."""


class SelfTestError(UsctError):
    """A back end did not reproduce the stored answer to the test frame. `finding` states the difference."""

    def __init__(self, backend: str, finding: str) -> None:
        super().__init__(
            f"The model failed its self-test on {backend}: {finding}. The file is damaged, or this back end computes "
            "it wrongly. Export it again, or try the ONNX file with --device cpu."
        )
        self.finding = finding


class FrameError(UsctError):
    """One frame cannot give a trustworthy result. Other frames are unaffected.

    `fault.code` names the cause for programs. `health` is the model's health report, or None if the model never ran.
    """

    def __init__(self, code: Code, problem: str, remedy: str = "", health: Any = None) -> None:
        super().__init__(code, problem, remedy, health)  # Pickling passes these back to the constructor.
        self.fault = Fault(code, problem, remedy)
        self.health = health

    def __str__(self) -> str:
        return self.fault.reason


def install_command(extra: str) -> str:
    """Return the pip command that installs an optional extra, for use in a message."""
    return f"pip install '.[{extra}]' (in the usct-edge checkout)"


@contextmanager
def reading(path: Path, kind: str, remedy: str = "Copy or save it again.") -> Iterator[None]:
    """Turn any exception in the block into a UsctError that names the file, its expected `kind` and the remedy."""
    try:
        yield
    except UsctError:
        raise
    except FileNotFoundError as error:
        raise UsctError(f"{error.filename or path} does not exist. Check the path.") from error
    except Exception as error:
        detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UsctError(f"{path} cannot be read as {kind}: {detail}. {remedy}") from error
