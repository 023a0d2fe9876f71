"""The scanners' file formats. A file that has a recording in none of them is tried as the plain form."""

from usct_edge.runtime.channels.forms.recording import Form

FORMS: dict[str, Form] = {}
