// The pictures of one point. views.py describes the panels and their layers.
"use strict";
const byId = (id) => document.getElementById(id);
const front = JSON.parse(byId("data").textContent);
const config = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false };
const BLUE = "#1f5fa8", GREY = "#8c8c8c", RED = "#c0392b";
const NUMBERS = { exponentformat: "power", minexponent: 6, automargin: true, zerolinecolor: "#ccc" };
const MOST_DOTS = 3000, RUNS = 1500;

// Plotly reads tags in its labels.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function element(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const decoded = new WeakMap();
function numbers(packed) {
  if (!decoded.has(packed)) decoded.set(packed, decode(packed));
  return decoded.get(packed);
}

function decode({ stored, size, offset, first, step, count }) {
  if (stored === undefined) return new Float64Array(count).map((_, index) => first + index * step);
  const text = atob(front.store[stored]), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const values = new (size === 4 ? Float32Array : Float64Array)(bytes.buffer);
  return new Float64Array(values).map((value) => value + offset);
}

// The samples in view. Of too many, the least and greatest of each run, so that no spike is lost.
function visible(x, y, range) {
  let start = 0, stop = x.length;
  while (range && start < stop - 1 && x[start + 1] < range[0]) start++;
  while (range && stop > start + 1 && x[stop - 2] > range[1]) stop--;
  if (stop - start <= MOST_DOTS) return { x: [...x.subarray(start, stop)], y: [...y.subarray(start, stop)] };
  const kept = [], length = Math.ceil((stop - start) / RUNS);
  for (let run = start; run < stop; run += length) {
    let low = run, high = run;
    for (let index = run; index < Math.min(run + length, stop); index++) {
      if (y[index] < y[low] || Number.isNaN(y[low])) low = index;
      if (y[index] > y[high] || Number.isNaN(y[high])) high = index;
    }
    kept.push(Math.min(low, high), Math.max(low, high));
  }
  return { x: kept.map((index) => x[index]), y: kept.map((index) => y[index]), dense: true };
}

// Plotly takes a number on a date axis as local time, and text as it is written.
const toAxis = (panel, value) => (panel.options.dates ? new Date(value).toISOString().slice(0, -1) : value);
const fromAxis = (value) =>
  typeof value === "number" ? value : Date.parse(value.includes(" ") || value.includes("T") ? `${value.replace(" ", "T")}Z` : value);

// The range of each group of panels, as [across, up]. Null leaves an axis to Plotly.
const ranges = {};
const resetRange = (panel) => (ranges[panel.group] = structuredClone(panel.options.range ?? [null, null]));

function lineTraces(panel, name, layer) {
  const column = Number(byId("column").value || 0), pick = (lines) => numbers(lines[column] ?? lines[0]);
  const [x, y] = [pick(layer.x), pick(layer.y)];
  const shown = panel.kind === "series" ? visible(x, y, ranges[panel.group][0]) : { x: [...x], y: [...y] };
  const isLine = name === "answer" ? !panel.options.dots : shown.dense;
  const color = { answer: BLUE, data: shown.dense ? "#bbb" : GREY, waypoints: RED }[name] ?? "#555";
  const size = shown.x.length > 400 ? 3 : shown.x.length > 60 ? 5 : 8;
  const trace = {
    name, x: shown.x.map((value) => toAxis(panel, value)), y: shown.y, mode: isLine ? "lines" : "markers",
    line: { color, width: shown.dense && name !== "answer" ? 1 : 1.8 }, marker: { color, size },
  };
  if (panel.kind !== "scatter") return [trace];
  const known = shown.y.filter(Number.isFinite), ends = [Math.min(...known), Math.max(...known)];
  return [{ x: ends, y: ends, mode: "lines", line: { color: BLUE, width: 1 }, hoverinfo: "skip" }, trace];
}

function imageTraces(panel, name, tiles) {
  const [left, right] = ranges[panel.group][0];
  // The window lies over the reduced picture, where it would show as a sharper square.
  const isClose = panel.group === "zoom" || right - left < (panel.options.range[0][1] + 0.5) / 2;
  return tiles.slice(0, isClose ? 2 : 1).map(({ stored, x0, dx, y0, dy }) => ({
    type: "image", name, source: `data:image/png;base64,${front.store[stored]}`, x0, dx, y0, dy,
    // Smoothing stops a shrunken picture aliasing, but would wash a residual's noise out.
    zsmooth: name !== "residual" && (right - left) / dx > panel.plot.clientWidth ? "fast" : false,
    hoverinfo: "skip",
  }));
}

function layoutOf(panel) {
  const [across, up] = ranges[panel.group], { dates, names, equal } = panel.options;
  const isImage = panel.kind === "image";
  const axis = (label, range) => ({
    title: { text: plain(label), standoff: 4 }, ...NUMBERS,
    ...(range ? { range: [...range] } : { autorange: true }),
    ...(isImage && { showgrid: false, zeroline: false, constrain: "domain" }),
  });
  const xaxis = axis(panel.labels[0], across?.map((value) => toAxis(panel, value))), yaxis = axis(panel.labels[1], up);
  if (dates) xaxis.type = "date";
  if (names) Object.assign(xaxis, { tickvals: names.map((_, index) => index), ticktext: names.map(plain), zeroline: false });
  yaxis.fixedrange = panel.kind === "series";
  yaxis.scaleanchor = equal || panel.kind === "plane" ? "x" : false;
  const margin = { t: 6, r: 6, b: 38, l: isImage ? 46 : 64 };
  return { xaxis, yaxis, margin, font: { size: 11 }, showlegend: false, shapes: zoomOutline(panel) };
}

function zoomOutline(panel) {
  if (panel.group !== "whole" || !ranges.zoom) return [];
  const [across, up] = ranges.zoom, [x0, x1] = across.map((value) => toAxis(panel, value));
  if (up) return [{ type: "rect", x0, x1, y0: up[0], y1: up[1], line: { color: "#00b862", width: 1.5 } }];
  return [{ type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, fillcolor: "#00b86222", line: { color: "#00b86266", width: 1 } }];
}

// Says where a picture is not at full resolution.
function resolution(panel, layer) {
  if (layer?.[0]?.partial) return panel.group === "zoom" ? "" : " only in the window at this weight";
  const factor = Math.round(layer?.reduced ?? layer?.[0]?.reduced ?? 1);
  if (factor <= 1) return "";
  const isWindow = panel.group === "zoom" && (layer.windowed || layer.length > 1);
  const isHome = JSON.stringify(ranges[panel.group]) === JSON.stringify(panel.options.range);
  return isWindow && isHome ? "" : ` reduced ${factor}×`;
}

function drawPanel(panel, point) {
  const layers = { ...front.data, ...point.layers }, own = panel.layers.filter((name) => !(name in front.data));
  const traces = panel.layers.filter((name) => name in layers)
    .flatMap((name) => (panel.kind === "image" ? imageTraces : lineTraces)(panel, name, layers[name]));
  const isMissing = own.length > 0 && !own.some((name) => name in layers);
  panel.missing.textContent = !isMissing ? "" : point.solved ? "Not kept at this weight." : "This point is not solved.";
  panel.remark.textContent = resolution(panel, layers[own.at(-1) ?? panel.layers[0]]);
  return Plotly.react(panel.plot, traces, layoutOf(panel), config);
}

function buildPanel(panel) {
  const images = front.panels.filter(({ kind }) => kind === "image"), zooms = images.filter(({ group }) => group === "zoom");
  const figure = element("figure", byId("panels"), { className: panel.kind });
  figure.classList.toggle("alone", panel.kind === "image" && images.length < 3);
  figure.classList.toggle("second", images.length > 3 && zooms.length === 1 && panel === zooms[0]);
  panel.remark = element("small", element("figcaption", figure, { textContent: panel.title }));
  panel.plot = element("div", figure, { className: "plot" });
  panel.missing = element("p", figure, { className: "missing" });
  if (panel.options.legend) {
    const { ends, colours } = panel.options.legend, bar = element("div", figure, { className: "shades" });
    element("span", bar, { textContent: ends[0] });
    element("i", bar).style.background = `linear-gradient(to right, ${colours})`;
    element("span", bar, { textContent: ends[1] });
  }
  resetRange(panel);
}

// Dragging zooms a group of panels, a double click undoes that, and a click moves the zoom's window.
function listenTo(panel, redraw) {
  panel.plot.on("plotly_relayout", (change) => {
    const moved = ["xaxis", "yaxis"].map((axis) => `${axis}.range[0]` in change && [0, 1].map((end) => fromAxis(change[`${axis}.range[${end}]`])));
    if (!moved.some(Boolean)) return;
    ranges[panel.group] = moved.map((range, axis) => range || ranges[panel.group][axis]);
    redraw();
  });
  let isDouble = false;
  panel.plot.on("plotly_doubleclick", () => {
    isDouble = true;
    setTimeout(() => (isDouble = false));
    byId("reset").click();
  });
  // Plotly's own click event needs a sample under the pointer.
  panel.plot.addEventListener("click", ({ target, clientX, clientY }) => {
    if (panel.group !== "whole" || !ranges.zoom || !target.matches(".nsewdrag") || isDouble) return;
    const box = target.getBoundingClientRect(), { xaxis, yaxis } = panel.plot.layout;
    const shares = [(clientX - box.left) / box.width, (box.bottom - clientY) / box.height];
    ranges.zoom = ranges.zoom.map((range, axis) => {
      const [low, high] = [xaxis, yaxis][axis].range.map(fromAxis);
      return range && range.map((end) => end + low + shares[axis] * (high - low) - (range[0] + range[1]) / 2);
    });
    redraw();
  });
}
