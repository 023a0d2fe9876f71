// The console's state and controls. Whatever comes from the service enters the page as text, never as markup.

import { decoded, draw } from "./drawing.js";

const STALE_AFTER_S = 2;
const REFRESH_MS = 66; // Fifteen images a second are enough to watch, and leave the cores to the engine.
const TIMEOUT_MS = 5000;

const $ = (id) => document.getElementById(id);
const now = () => performance.now() / 1000;
const page = { status: null, view: null, has: "", arrived: 0, frozen: false, lost: null, drawn: null, refusal: "" };

function say(id, text) {
  if ($(id).textContent !== (text ?? "")) $(id).textContent = text ?? "";
}

async function ask(path, method = "GET") {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { method, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  $("login").hidden = response.status !== 401;
  const answer = await response.json();
  if (!response.ok) throw new Error(response.status === 401 ? "the token is missing or wrong" : answer.error);
  return answer;
}

// The age is counted here, so that an image also goes stale when the service stops answering.
function state() {
  const { status, view } = page, age = now() - page.arrived, old = `${age.toFixed(0)} s old`;
  if (page.frozen) return ["frozen", `FROZEN on frame ${view.line.frame}, ${old}`];
  if (page.lost) return ["stale", `${view ? `STALE, ${old}` : "No image"}: ${page.lost}`];
  if (status?.latest?.status === "rejected") {
    return ["stale", `${view ? `STALE, ${old}` : "No image"}: frame ${status.latest.frame} was rejected. ${status.latest.reason}`];
  }
  if (!view) return ["stale", status ? "No image: waiting for the first frame" : "Connecting"];
  if (age > STALE_AFTER_S) return ["stale", `STALE, ${old}: no newer frame has come`];
  return ["live", "Live"];
}

function showImage() {
  const [kind, text] = state(), canvas = $("image"), window = ["low", "high"].map((id) => Number($(id).value));
  $("state").className = kind;
  say("state", text);
  document.querySelector("aside").classList.toggle("old", page.lost !== null);
  $("health").classList.toggle("old", !page.lost && kind === "stale" && page.status?.latest?.status === "ok");
  $("snapshot").disabled = $("freeze").disabled = !page.view;
  if (page.view) ["low", "high"].forEach((id, n) => say(`${id}-value`, `${window[n]} ${page.view.scale.unit}`));
  const drawing = [page.has, kind, window, canvas.clientWidth, canvas.clientHeight].join();
  if (drawing !== page.drawn) draw(canvas, page.view, window, kind);
  page.drawn = drawing;
}

function showElements(rows) {
  if ($("elements").dataset.rows === JSON.stringify(rows)) return;
  $("elements").dataset.rows = JSON.stringify(rows);
  const made = (tag, properties) => Object.assign(document.createElement(tag), properties);
  $("elements").replaceChildren(...rows.flatMap(({ name, first, states }) => {
    const unwell = ["dead", "noisy", "weak"].map((wanted) => [wanted, runs(states, wanted, first)]).filter(([, list]) => list);
    const text = [`${name} ${first}-${first + states.length - 1}`, ...unwell.map((pair) => pair.join(" "))].join(" · ");
    const row = made("div", { className: states.length > 40 ? "row" : "row few" });
    row.append(...states.map((className, n) => made("i", { className, title: `${first + n}: ${className}` })));
    return [made("div", { className: "row-name", textContent: text }), row];
  }));
}

function runs(states, wanted, first) {
  const marks = states.map((each) => (each === wanted ? "x" : " ")).join("");
  return [...marks.matchAll(/x+/g)].map(({ 0: { length }, index }) =>
    length > 1 ? `${first + index}-${first + index + length - 1}` : first + index).join(", ");
}

function showStatus({ latest, elements, frames, frames_per_s, latency_ms, backend, disk_fault, weights }) {
  const verdict = latest?.health?.verdict ?? latest?.status ?? "", kept = weights.history.filter((entry) => !entry.rolled_back);
  say("probe", weights.probe === null ? "No probe is named" : `Probe ${weights.probe}`);
  say("verdict", verdict);
  $("verdict").className = `badge ${verdict}`;
  say("action", latest?.health?.action && `Action: ${latest.health.action}.`);
  showElements(elements);
  say("rate", `${frames_per_s.toFixed(1)} frames/s`);
  say("latency", latency_ms.p50 === null ? "no recent frame" : `${latency_ms.p50} ms, p99 ${latency_ms.p99} ms`);
  say("counts", `${frames.ok + frames.degraded} served, ${frames.rejected} rejected, ${frames.dropped} dropped`);
  say("backend", backend);
  say("disk", disk_fault && `${disk_fault} Results are not being saved.`);
  say("weights", weights.active.slice(0, 12));
  const since = kept.find((entry) => entry.weights === weights.active)?.accepted;
  say("weights-note", since ? `adapted at ${new Date(since).toLocaleString("sv")}` : "the engine's own");
  const stored = weights.held ? "Updates are held since a roll-back." : `Updates stored for this probe: ${kept.length}.`;
  say("updates", weights.no_updates ?? stored);
  say("weights-fault", page.refusal || weights.fault);
  $("rollback").disabled = weights.built_in;
  $("resume").hidden = !weights.held;
}

function showExamination(current) {
  const patient = ({ patient_id, patient_name }) => [patient_name, patient_id].filter(Boolean).join(" · ");
  const shown = page.view?.examination, started = new Date(current.started).toLocaleString("sv");
  say("patient", patient(current));
  say("study", `${current.study_id ? `Study ${current.study_id}, started` : "Started"} at ${started}`);
  say("other-examination", shown && shown.study_uid !== current.study_uid ? `The image is from another examination: ${patient(shown)}` : "");
}

function resetWindow() {
  if (!page.view) return;
  const { scale } = page.view, [min, max] = scale.reach, step = max - min > 500 ? 5 : 1;
  for (const id of ["low", "high"]) Object.assign($(id), { min, max, step, value: scale[id] });
}

async function refresh() {
  const asked = now(), status = await ask(page.frozen ? "view?image=0" : `view?has=${page.has}`);
  if (status.view && !page.frozen) {
    const otherScale = ["unit", "low"].some((key) => page.view?.scale[key] !== status.view.scale[key]);
    page.view = decoded(status.view);
    page.has = `${status.run}/${status.view.line.frame}`;
    page.arrived = Math.max(asked, now() - 0.5) - status.view.age_s;
    if (otherScale) resetWindow();
  }
  showStatus((page.status = status));
  showExamination(status.examination);
}

async function command(path) {
  const probe = encodeURIComponent(page.status.weights.probe);
  page.refusal = await ask(`${path}?probe=${probe}`, "POST").then(() => "", (error) => error.message);
}

$("low").oninput = () => ($("low").value = Math.min($("low").value, $("high").value - $("low").step));
$("high").oninput = () => ($("high").value = Math.max($("high").value, Number($("low").value) + Number($("low").step)));
$("reset").onclick = resetWindow;
$("rollback").onclick = () => command("rollback");
$("resume").onclick = () => command("resume");
$("freeze").onclick = () => {
  $("freeze").setAttribute("aria-pressed", (page.frozen = !page.frozen));
  showImage();
};
$("snapshot").onclick = () => {
  const download = `usct-edge_${String(page.view.line.frame).padStart(6, "0")}.png`;
  Object.assign(document.createElement("a"), { download, href: $("image").toDataURL() }).click();
};
$("examination").onsubmit = async (event) => {
  event.preventDefault();
  const given = new URLSearchParams([...new FormData(event.target)].filter(([, value]) => value.trim()));
  const refusal = await ask(`examination?${given}`, "POST").then(() => "", (error) => `Not started. ${error.message}`);
  say("examination-fault", refusal);
  if (refusal) return;
  event.target.reset();
  $("new-examination").open = false;
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim().replace(/[^!-~]/g, "?"));
  $("token").value = "";
};

setInterval(showImage, 100);
for (;;) {
  const pause = new Promise((resolve) => setTimeout(resolve, page.frozen || page.lost ? 250 : REFRESH_MS));
  page.lost = await refresh().then(() => null, (error) => (error.name === "Error" ? error.message : "the service does not answer"));
  showImage();
  await pause;
}
