"""Everything is in pyproject.toml. This file only stops a setuptools that would ignore it, and install nothing."""

import sys

import setuptools

if int(setuptools.__version__.split(".")[0]) < 77:
    print(
        f"usct-edge cannot be built with setuptools {setuptools.__version__}, which an old pip takes from the system, "
        "as on JetPack 6. Run: pip install --upgrade pip, and then install again.",
        file=sys.stderr,
    )
    sys.exit(2)
setuptools.setup()
