"""The README's two pictures, from the two demos. It needs chromium.

python -m benchmarks.pictures
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.support.service import COMMAND

DOCS = Path(__file__).parents[1] / "docs"

with tempfile.TemporaryDirectory() as folder:
    subprocess.run([*COMMAND, "demo", "--output", folder], check=True)
    left, right = (Image.open(Path(folder, name)) for name in ("demo.png", "denoised.png"))
    left = left.resize((round(left.width * 0.8), round(left.height * 0.8)), Image.Resampling.LANCZOS)
    both = Image.new("RGB", (left.width + right.width, left.height), "white")
    both.paste(left), both.paste(right, (left.width, (left.height - right.height) // 2))
    both.save(DOCS / "results.png", optimize=True)

    with (
        subprocess.Popen([*COMMAND, "demo", "--live"], cwd=folder, stdout=subprocess.PIPE) as demo,
        sync_playwright() as driver,
    ):
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1280, "height": 560})
        page.goto([re.search(r"http\S+", demo.stdout.readline().decode())[0] for _ in range(2)][1])
        page.wait_for_selector("text=adapted at", timeout=120_000)
        page.wait_for_timeout(6000)
        page.screenshot(path=DOCS / "console.png")
        demo.terminate()
