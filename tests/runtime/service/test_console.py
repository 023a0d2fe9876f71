"""The console, in Chromium."""

import base64
import io
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pydicom
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.iq_scenes import scene
from tests.support.service import Service, made_update
from usct_edge.runtime import FrameError

FRAME = scene(shape=(96, 96))[0]
MARKUP = '<img src=x onerror="document.title=1">'
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser(tool):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium", "chromium-browser", "google-chrome"))


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1200, "height": 700}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


@contextmanager
def scanning(service, frame, **labels):
    def send():
        while not done.wait(0.1):
            service.client(frame, **labels)

    done = threading.Event()
    (thread := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def canvas(page):
    content = base64.b64decode(page.evaluate("document.querySelector('canvas').toDataURL()").partition(",")[2])
    return np.array(Image.open(io.BytesIO(content)).convert("RGB")).astype(int)


def red(pixels):
    return (pixels == (0xEF, 0x44, 0x44)).all(2).sum()


def test_an_operator_can_watch_window_freeze_snapshot_and_roll_back(page, tmp_path):
    requests, state = [], page.locator("#state")
    page.on("request", lambda request: requests.append(request.url))
    with Service(tmp_path, "a2a", "--probe", MARKUP) as service:
        page.goto(service.url)
        expect(state).to_contain_text("waiting for the first frame")
        with scanning(service, FRAME, pixel_mm=(0.1, 0.2)):
            expect(state).to_have_text("Live")
            expect(page.locator("#probe")).to_have_text(f"Probe {MARKUP}")
            live = canvas(page)
            # The rows through the middle that are grey from end to end of a panel: half as many as its columns.
            grey = (np.ptp(live, axis=2) == 0) & (live[..., 0] > 0)
            rows, columns = np.flatnonzero(grey.mean(1) > 0.4), np.flatnonzero(grey.mean(0) > 0.15)
            assert len(columns) / len(rows) == pytest.approx(4, rel=0.06) and not red(live)
            raw, denoised = (part[:, -30:-5].mean() for part in np.array_split(live[rows[-40:]][:, columns, 0], 2, 1))
            assert raw > denoised + 40  # where the scene holds only noise

            page.locator("#low").fill("-20")
            expect(page.locator("#low-value")).to_have_text("-20 dB")
            assert canvas(page).mean() < 0.6 * live.mean()
            page.get_by_text("Reset window").click()
            page.get_by_text("Freeze").click()
            expect(state).to_contain_text("FROZEN")
            update = made_update(0, MARKUP, service.active(), acquisition="0.1 x 0.2 mm")
            frozen, weights = canvas(page), service.client.offer(update)["active"]
            expect(page.locator("#weights")).to_have_text(weights[:12])
            with page.expect_download() as download:
                page.get_by_text("Snapshot").click()
            np.testing.assert_array_equal(Image.open(download.value.path()).convert("RGB"), frozen)
            page.get_by_text("Freeze").click()
            expect(state).to_have_text("Live")

            page.get_by_role("button", name="Roll back").click()
            expect(page.locator("#weights-note")).to_have_text("the engine's own")
            page.get_by_text("Resume updates").click()
            expect(page.locator("#updates")).not_to_contain_text("held")
            assert service.active() != weights
        expect(state).to_contain_text("no newer frame")
        assert red(canvas(page)) > 5000
    expect(state).to_contain_text("does not answer")
    assert all(url.startswith(service.url) for url in requests) and page.title() == "usct-edge console"


def test_it_asks_for_the_token_then_names_failed_elements_and_marks_a_rejection(page, tmp_path, sample):
    (tmp_path / "token").write_text(token := "x" * 20)
    damaged = sample[0].copy()
    damaged[:2, 3] = damaged[1:3, ..., 60:68] = 0
    with Service(tmp_path, "mux", "--token-file", tmp_path / "token", token=token) as service:
        service.client(damaged)
        page.goto(service.url)
        page.get_by_label("token").fill(token)
        page.get_by_role("button", name="Connect").click()
        expect(page.locator("#verdict")).to_have_text("degraded")
        expect(page.locator("#action")).to_contain_text("take the probe out of service")
        titles = page.locator("#elements .dead").evaluate_all("all => all.map(each => each.title)")
        assert titles == [f"{number}: dead" for number in (3, *range(221, 229))]
        with suppress(FrameError):
            service.client(0 * damaged)
        expect(page.locator("#state")).to_contain_text("frame 1 was rejected")
        assert red(canvas(page)) > 3000


def test_an_operator_starts_a_new_examination(page, tmp_path):
    with Service(tmp_path, "a2a", "--format", "dicom", "--patient-id", "first") as service:
        service.client(FRAME)
        page.goto(service.url)
        expect(page.locator("#patient")).to_have_text("first")
        page.get_by_text("New examination").click()
        page.get_by_label("Patient name").fill(name := "<b>Ö & Co</b>^Jo")
        page.get_by_label("Study ID").fill("x" * 17)
        page.get_by_text("Start examination").click()
        expect(page.locator("#examination-fault")).to_contain_text("the limit for DICOM is 16")
        page.get_by_label("Study ID").fill("S2")
        page.get_by_text("Start examination").click()
        expect(page.locator("#patient")).to_contain_text(f"{name} · UNIDENTIFIED-")
        expect(page.locator("#other-examination")).to_have_text("The image is from another examination: first")
        service.client(FRAME)
        expect(page.locator("#other-examination")).to_be_empty()
        service.stop()
    first, second = map(pydicom.dcmread, sorted(service.output.glob("*.dcm")))
    assert (first.PatientID, second.PatientName, second.StudyID) == ("first", name, "S2")
    assert first.StudyInstanceUID != second.StudyInstanceUID


def test_guesses_are_hatched_and_nothing_else_is(page, tmp_path):
    guesses = np.zeros((100, 100), np.uint8)
    guesses[:50] = 1
    panel = {"shape": [100, 100], "spacing": [1, 1], "origin": [0, 0], "unit": "mm", "step": 1, "zero": 0, "title": ""}
    panel |= {"values": base64.b64encode(bytes(20_000)).decode(), "guesses": base64.b64encode(guesses).decode()}
    scale = {"name": "", "unit": "", "colours": base64.b64encode(bytes([0, 200, 0, *[9] * 756])).decode()}
    view = {"panels": [panel], "scale": scale, "line": {"frame": 0, "health": {}, "weights": ""}}
    script = """async (view) => {
        const { decoded, draw } = await import("./drawing.js"), canvas = document.querySelector("canvas");
        draw(canvas, decoded(view), [0, 253], "live");
        return canvas.toDataURL();
    }"""
    with Service(tmp_path, "a2a") as service:
        page.goto(service.url)
        content = base64.b64decode(page.evaluate(script, view).partition(",")[2])
    green = (np.array(Image.open(io.BytesIO(content)).convert("RGB")) == (0, 200, 0)).all(2)
    rows, columns = (np.flatnonzero(green.sum(axis) > 100) for axis in (1, 0))
    upper, lower = np.array_split(green[rows[2] : rows[-2], columns[2] : columns[-2]], 2)
    assert upper.mean() == pytest.approx(5 / 7, abs=0.03) and lower[2:].all()


def test_another_page_can_neither_read_nor_command_nor_frame_it(page, tmp_path):
    (site := tmp_path / "site").mkdir()
    other = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=other.serve_forever, daemon=True).start()
    with other, Service(tmp_path, "a2a", "--probe", "P") as service:
        service.client(FRAME)
        weights = service.client.offer(made_update(0, "P", service.active()))["active"]
        (site / "index.html").write_text(f'<iframe src="{service.url}"></iframe>')
        page.goto(f"http://127.0.0.1:{other.server_port}")
        script = """async (url) => {
            await fetch(`${url}/rollback`, {method: "POST", mode: "no-cors"}).catch(() => {});
            await fetch(`${url}/frames`, {method: "POST", mode: "no-cors", body: "x"}).catch(() => {});
            return fetch(`${url}/view`).then(() => "read", () => "blocked");
        }"""
        assert page.evaluate(script, service.url) == "blocked" and not page.frames[1].query_selector("#rollback")
        assert service.active() == weights and service.client.status()["frames"]["in"] == 1
        other.shutdown()
