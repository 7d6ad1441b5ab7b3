// The curve, the sliders and the table, and which point they show.
const FAMILIES = [BLUE, "#8a3ffc"];
const isSurface = front.sliders.length > 1;
let current = front.opening;

function drawCurve() {
  const scale = byId("log").checked ? "log" : "linear", { labels, lines, marks } = front.chart;
  const trace = (places, style) => ({
    x: places.map((place) => place?.[0] ?? null), y: places.map((place) => place?.[1] ?? null),
    mode: "markers", hoverinfo: "skip", showlegend: false, ...style,
  });
  const marked = (index, name, marker) =>
    index === null ? [] : [trace(front.points[index][scale], { name, marker, showlegend: true })];
  const axis = (index) => {
    const costs = lines.flatMap((line) => line.log).filter(Boolean).map((place) => Math.log10(place[index]));
    const decades = Math.max(...costs) - Math.min(...costs);
    // Plotly would write a bare 2 and 5 between the powers of ten.
    const ticks = scale === "log" && decades > 0.8 && { dtick: decades > 2 ? Math.ceil(decades / 6) : "D2" };
    return { title: { text: plain(labels[index]), standoff: 6 }, type: scale, ...NUMBERS, minorloglabels: "complete", ...ticks };
  };
  return Plotly.react("curve", [
    trace(front.points.map((point) => point[scale][0]), { name: "points", hoverinfo: "none", marker: { color: isSurface ? GREY : BLUE, size: 5 } }),
    ...lines.map((line, index) => trace(line[scale], {
      mode: "lines", line: { color: FAMILIES[line.family], width: 1.2 }, name: plain(`weight of ${front.sliders[line.family].term}`),
      showlegend: isSurface && lines[index - 1]?.family !== line.family,
    })),
    ...marks[scale].map((mark) => trace([mark.place], {
      mode: "text", text: isSurface && !mark.family ? mark.text : `  ${mark.text}`, cliponaxis: false, textfont: { color: FAMILIES[mark.family], size: 10 },
      textposition: !isSurface ? "top right" : mark.family ? "middle right" : "top center",
    })),
    ...marked(front.knee, "knee", { symbol: "star", size: 14, color: "#d9531e" }),
    ...marked(front.chosen, "chosen", { symbol: "circle-open", size: 15, color: "#0a8043", line: { width: 3 } }),
    ...marked(current, "shown", { symbol: "square-open", size: 22, color: "#222" }),
  ], {
    xaxis: axis(0), yaxis: axis(1), margin: { t: 10, r: 36, b: 45, l: 55 }, font: { size: 11 }, uirevision: scale,
    hovermode: "closest", hoverdistance: 20, legend: { orientation: "h", y: 1.03, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
  }, { ...config, doubleClick: "autosize" });
}

const drawPanels = () => Promise.all(front.panels.map((panel) => drawPanel(panel, front.points[current])));

function show(index) {
  const point = front.points[(current = index)];
  front.sliders.forEach(({ input, output }, axis) => {
    input.value = point.place[axis];
    input.ariaValueText = output.textContent = point.weights[axis];
  });
  for (const name of ["chosen", "knee"]) byId(name).ariaPressed = String(front[name] === index);
  // The chosen point's message stays above the pictures, which would jump if it came and went.
  byId("verdict").textContent = `${point.verdict}. ${index === front.chosen ? "" : point.message}`;
  byId("rows").replaceChildren();
  for (const cells of point.rows) {
    const row = byId("rows").insertRow();
    for (const text of cells) row.insertCell().textContent = text;
  }
  return Promise.all([drawCurve(), drawPanels()]);
}

// The point nearest to the sliders. A chosen point between a surface's own is reached by its button.
function slid() {
  const distance = ({ place }, index) =>
    place.reduce((sum, step, axis) => sum + Math.abs(step - front.sliders[axis].input.value), 0) +
    (index === front.chosen ? (isSurface ? 0.5 : -0.5) : 0);
  const distances = front.points.map(distance);
  show(distances.indexOf(Math.min(...distances)));
}

front.sliders.forEach((slider, axis) => {
  const label = element("label", byId("sliders"));
  slider.output = element("output", element("span", label, { textContent: `Weight of ${slider.term}: ` }));
  slider.input = element("input", label, { type: "range", id: `slider${axis || ""}`, min: 0, max: slider.count - 1, oninput: slid });
});
for (const [name, title] of [["chosen", "Chosen"], ["knee", "Knee"]]) {
  if (front[name] === null) continue;
  const textContent = `${title}: ${front.points[front[name]].weights.join(", ")}`;
  Object.assign(byId(name), { hidden: false, textContent, onclick: () => show(front[name]) });
}
front.columns.forEach((name, index) => byId("column").add(new Option(name, index)));
Object.assign(byId("column"), { hidden: !front.columns.length, onchange: drawPanels });
for (const textContent of front.summary) element("p", byId("summary"), { textContent });
front.panels.forEach(buildPanel);
document.querySelector("main").classList.toggle("bare", !front.panels.length);
const help = [
  ...(ranges.zoom ? ["Click a picture to move the zoom there."] : []),
  ...(front.panels.length ? ["Drag to magnify, and double-click to go back."] : []),
];
byId("notes").textContent = [...front.notes, ...help].join(" ");
byId("message").textContent = front.points[front.chosen]?.message ?? "";
byId("log").checked = front.points[front.opening].log[0] !== null;
byId("reset").hidden = !front.panels.length;
byId("reset").onclick = () => {
  front.panels.forEach(resetRange);
  drawPanels();
};
byId("log").onchange = drawCurve;
show(current).then(() => {
  for (const event of ["plotly_hover", "plotly_click"]) {
    byId("curve").on(event, ({ points: [{ pointIndex }] }) => pointIndex !== current && show(pointIndex));
  }
  for (const panel of front.panels) listenTo(panel, drawPanels);
  document.body.dataset.ready = "true";
});
