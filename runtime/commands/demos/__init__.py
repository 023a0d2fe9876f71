"""The bundled models on the bundled scans: as pictures, or live."""
