"""The patient and study that a frame belongs to. No repr and no error message here contains a patient's name or ID."""

import unicodedata
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code

# The limits are those of DICOM PS3.5, table 6.2-1, for the value representations LO, PN and SH.
# The standard counts characters, but readers such as dciodvfy count bytes, so these are bytes of UTF-8.
MAX_BYTES = {"patient_id": 64, "patient_name": 64, "study_id": 16}
MAX_NAME_GROUPS = 3  # alphabetic, ideographic and phonetic, separated by =
MAX_NAME_COMPONENTS = 5  # family, given, middle, prefix and suffix, separated by ^
FIELDS = tuple(MAX_BYTES)
GENERATED_PREFIX = "UNIDENTIFIED-"
STUDY_NAMESPACE = uuid.UUID("7d0c1f0e-5b3a-4c86-9a52-e3f4b86d21c7")


@dataclass(frozen=True, repr=False)
class Identity:
    """The patient and study as a user gives them. A field that was not given is empty."""

    patient_id: str = ""
    patient_name: str = ""
    study_id: str = ""

    @classmethod
    def checked(cls, given: Mapping[str, str | None]) -> "Identity":
        """Return the FIELDS that are in `given`. Raises FrameError if one is blank, or DICOM cannot hold it."""
        return cls(**{name: _checked(name, text) for name in FIELDS if (text := given.get(name)) is not None})


@dataclass(frozen=True)
class Examination:
    """One DICOM study of one patient."""

    identity: Identity = field(repr=False)  # Its patient ID is never empty.
    study_uid: str
    started: datetime = field(repr=False, compare=False)  # in local time

    @classmethod
    def start(cls, given: Identity) -> "Examination":
        """Start an examination now, with a generated patient ID if none is given.

        It is a new study, unless a study ID is given: the same patient and study ID are the same study in every run.
        """
        patient_id = given.patient_id or GENERATED_PREFIX + uuid.uuid4().hex[-12:].upper()
        key = "\\".join((patient_id, given.patient_name, given.study_id))  # No field contains a backslash.
        study = uuid.uuid5(STUDY_NAMESPACE, key) if given.study_id else uuid.uuid4()
        return cls(replace(given, patient_id=patient_id), f"2.25.{study.int}", datetime.now().astimezone())


def _checked(name: str, text: str) -> str:
    text = text.strip()
    subject = f"The {name.replace('_id', ' ID').replace('_', ' ')}"
    if not text:  # An unset variable must not file a frame under the previous patient.
        raise FrameError(Code.BAD_REQUEST, f"{subject} is blank.", "Give one, or leave it out.")
    # Bytes that were not UTF-8 have become surrogates or U+FFFD.
    if any(character in "\\\ufffd" or unicodedata.category(character) in ("Cc", "Cs") for character in text):
        problem = f"{subject} has a backslash, a control character or bytes that are not UTF-8, which DICOM forbids."
        raise FrameError(Code.BAD_REQUEST, problem, "Remove them.")
    if (size := len(text.encode())) > MAX_BYTES[name]:
        problem = f"{subject} has {size} bytes in UTF-8, and the limit for DICOM is {MAX_BYTES[name]}."
        raise FrameError(Code.BAD_REQUEST, problem, "Shorten it.")
    groups = text.split("=")
    if name == "patient_name" and (
        len(groups) > MAX_NAME_GROUPS or any(len(group.split("^")) > MAX_NAME_COMPONENTS for group in groups)
    ):
        raise FrameError(
            Code.BAD_REQUEST,
            f"{subject} has more than DICOM's {MAX_NAME_COMPONENTS} components (^) or {MAX_NAME_GROUPS} groups (=).",
            "Write it as Family^Given^Middle^Prefix^Suffix.",
        )
    return text
