"""The examinations of a run: the current one, and those that requests have named."""

from collections import OrderedDict

from usct_edge.runtime.engines.examination import Examination, Identity

MAX_EXAMINATIONS = 1000  # Beyond this, the least recently used one is forgotten.


class Examinations:
    """The current examination, and an LRU cache of examinations by the identity that was given for them.

    Any thread may read `current`. Only the service's thread calls the methods.
    """

    def __init__(self, first: Identity | None = None) -> None:
        self._known: OrderedDict[Identity, Examination] = OrderedDict()
        self.start(first or Identity())

    def start(self, given: Identity) -> None:
        """Make a new examination the current one. A study ID that the patient already has continues that study."""
        if not (given.patient_id and given.study_id):
            self._known.pop(given, None)
        self.current = self._find(given)

    def named(self, given: Identity) -> Examination:
        """Return a request's examination. Missing fields come from the current one, unless the patient differs."""
        current = self.current.identity
        is_same_id = given.patient_id == current.patient_id and given.patient_name in ("", current.patient_name)
        if is_same_id or not (given.patient_id or given.patient_name):
            given = Identity(current.patient_id, current.patient_name, given.study_id or current.study_id)
        return self.current if given == current else self._find(given)

    def _find(self, given: Identity) -> Examination:
        examination = self._known.pop(given, None) or Examination.start(given)
        self._known[given] = examination
        if len(self._known) > MAX_EXAMINATIONS:
            self._known.popitem(last=False)
        return examination
