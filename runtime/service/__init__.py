"""The HTTP service, its console and its client."""

LOOPBACK = "127.0.0.1"
PORT = 8750
DEFAULT_URL = f"http://{LOOPBACK}:{PORT}"
RESULT_HEADER = "Usct-Result"
