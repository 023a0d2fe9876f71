"""The HTTP service, its console and its client."""

LOOPBACK, PORT = "127.0.0.1", 8750
DEFAULT_URL = f"http://{LOOPBACK}:{PORT}"
RESULT_HEADER = "Usct-Result"
