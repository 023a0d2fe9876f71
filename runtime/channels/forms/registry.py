"""The scanners' file formats. A file that has a recording in none of them is tried as the plain form."""

from usct_edge.runtime.channels.forms import picmus, uff, verasonics, zea
from usct_edge.runtime.channels.forms.recording import Form

FORMS: dict[str, Form] = {
    "verasonics": Form(verasonics.find, verasonics.read),
    "uff": Form(uff.find, uff.read),
    "zea": Form(zea.find, zea.read),
    "picmus": Form(picmus.find, picmus.read),
}
