// A view on a canvas, with its axes, colour bar and state, so that a snapshot of the canvas says all that the page does.

const MARGIN = { left: 58, top: 34, bottom: 72, bar: 96, gap: 14 };
const SHADES = 253;
const HATCH_PITCH = 7;
const INK = "#e6e9ee";
const MARKS = { stale: "#ef4444", frozen: "#60a5fa" };

function bytes(base64) {
  const text = atob(base64), result = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) result[n] = text.charCodeAt(n);
  return result;
}

export function decoded(view) {
  const panels = view.panels.map((panel) =>
    ({ ...panel, values: new Uint16Array(bytes(panel.values).buffer), guesses: panel.guesses && bytes(panel.guesses) }));
  return { ...view, panels, scale: { ...view.scale, colours: bytes(view.scale.colours) } };
}

function ticks(start, end, pixels) {
  const least = (50 * (end - start)) / pixels, decade = 10 ** Math.floor(Math.log10(least));
  const step = decade * [1, 2, 5, 10].find((n) => n * decade >= least), found = [];
  for (let n = Math.ceil(start / step); n * step <= end + 1e-9; n++) {
    found.push([((n * step - start) / (end - start)) * pixels, String(Number((n * step).toPrecision(6)))]);
  }
  return found;
}

function bitmap({ shape: [rows, columns], values, step, zero }, colours, [low, high]) {
  const image = new ImageData(columns, rows), last = colours.length / 3 - 1, perUnit = SHADES / (high - low);
  for (let n = 0; n < values.length; n++) {
    const shade = 3 * Math.max(0, Math.min(last, Math.floor((values[n] * step + zero - low) * perUnit)));
    for (let part = 0; part < 3; part++) image.data[4 * n + part] = colours[shade + part];
    image.data[4 * n + 3] = 255;
  }
  return asCanvas(image);
}

// Diagonal lines over the guesses, at the screen's own resolution. Each has a light edge, to show on any colour.
function hatching({ shape: [rows, columns], guesses }, width, height) {
  const image = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    const row = Math.floor((y * rows) / height) * columns;
    for (let x = HATCH_PITCH - 1 - (y % HATCH_PITCH); x < width - 1; x += HATCH_PITCH) {
      if (guesses[row + Math.floor((x * columns) / width)]) image.data.set([0, 0, 0, 220, 255, 255, 255, 110], 4 * (y * width + x));
    }
  }
  return asCanvas(image);
}

function asCanvas(image) {
  const canvas = new OffscreenCanvas(image.width, image.height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function label(pen, text, x, y, align) {
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

function drawPanel(pen, panel, picture, [x, y, width, height]) {
  pen.imageSmoothingEnabled = !panel.sharp;
  pen.drawImage(picture, x, y, width, height);
  if (panel.guesses) pen.drawImage(hatching(panel, width, height), x, y);
  pen.strokeRect(x - 0.5, y - 0.5, width + 1, height + 1);
  const [down, across] = [0, 1].map((n) => [-0.5, panel.shape[n] - 0.5].map((at) => panel.origin[n] + at * panel.spacing[n]));
  for (const [at, text] of ticks(...down, height)) {
    pen.fillRect(x - 6, y + at, 6, 1);
    label(pen, text, x - 9, y + at, "right");
  }
  for (const [at, text] of ticks(...across, width)) {
    pen.fillRect(x + at, y + height, 1, 6);
    label(pen, text, x + at, y + height + 16, "center");
  }
  const inMm = panel.unit === "mm";
  label(pen, panel.title, x + width / 2, y - 14, "center");
  label(pen, inMm ? "z (mm)" : "row", x - 6, y - 14, "right");
  label(pen, inMm ? "x (mm)" : "column (no scale is known)", x + width / 2, y + height + 34, "center");
}

function drawBar(pen, { colours, unit }, [low, high], [x, y, height]) {
  const beyond = colours.length > 3 * SHADES ? 26 : 0, colour = (shade) => `rgb(${colours.slice(3 * shade, 3 * shade + 3)})`;
  label(pen, unit, x, y - 14, "left");
  if (beyond) label(pen, `> ${high}`, x + 22, y + 8, "left");
  for (const [at, text] of ticks(low, high, height - beyond)) label(pen, text, x + 22, y + height - at, "left");
  for (let row = 0; row < height - beyond; row++) {
    pen.fillStyle = colour(Math.floor((row * SHADES) / (height - beyond)));
    pen.fillRect(x, y + height - 1 - row, 16, 1);
  }
  if (beyond) {
    pen.fillStyle = colour(SHADES);
    pen.fillRect(x, y, 16, 16);
  }
}

// `state` is live, frozen or stale. A stale image is also darkened and struck through.
export function draw(canvas, view, window, state) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight], pen = canvas.getContext("2d");
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillRect(0, 0, width, height);
  if (!view) return;
  Object.assign(pen, { font: "13px system-ui, sans-serif", textBaseline: "middle", fillStyle: INK, strokeStyle: "#46505f" });
  const { panels, scale, line } = view, [tall, wide] = [0, 1].map((n) => panels[0].shape[n] * panels[0].spacing[n]);
  const room = (width - MARGIN.bar) / panels.length - MARGIN.left - MARGIN.gap;
  const zoom = Math.min(room / wide, (height - MARGIN.top - MARGIN.bottom) / tall);
  const [w, h] = [wide, tall].map((side) => Math.max(1, Math.round(side * zoom))), pitch = MARGIN.left + w + MARGIN.gap;
  const left = Math.round((width - panels.length * pitch - MARGIN.bar) / 2);
  const top = Math.round(MARGIN.top + (height - MARGIN.top - MARGIN.bottom - h) / 2);
  const boxes = panels.map((_, n) => [left + n * pitch + MARGIN.left, top, w, h]);
  panels.forEach((panel, n) => drawPanel(pen, panel, bitmap(panel, scale.colours, window), boxes[n]));
  const caption = [scale.name, view.legend, `frame ${line.frame}`, line.probe, line.health.verdict, `weights ${line.weights.slice(0, 12)}`];
  label(pen, [...caption.filter(Boolean), "research use only"].join("  ·  "), width / 2, height - 14, "center");
  drawBar(pen, scale, window, [left + panels.length * pitch + 6, top, Math.max(h, 120)]);
  if (state === "live") return;
  Object.assign(pen, { strokeStyle: MARKS[state], lineWidth: 5, font: "bold 28px system-ui, sans-serif" });
  for (const [x, y] of boxes) {
    if (state === "stale") {
      pen.fillStyle = "rgb(0 0 0 / 55%)";
      pen.fillRect(x, y, w, h);
      pen.stroke(new Path2D(`M${x} ${y}l${w} ${h}m0 ${-h}l${-w} ${h}`));
    }
    pen.strokeRect(x, y, w, h);
    pen.fillStyle = MARKS[state];
    label(pen, state.toUpperCase(), x + w / 2, y + 26, "center");
  }
}
