// Draws the charts of page.html. Users' text enters the page only as text nodes, and Plotly only through `escaped`.
"use strict";

const runs = JSON.parse(document.getElementById("data").textContent);
const view = { run: 0, spike: 0, steps: null, log: false, hidden: new Set() };
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const escaped = (text) => text.replace(/[&<>]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const shortened = (text) => ([...text].length > 32 ? `…${[...text].slice(-31).join("")}` : text);
const ifSeveral = (sources) => (sources.length > 1 ? sources : []); // Of one, the main chart says it all.
const ALONE = runs.length === 1;

// A chart's series are runs or sources: each has a name, a colour and traces.
const series = (items, traces, place = (item, at) => at) =>
  items.map((item, at) => {
    const tone = colour(`c${place(item, at) % 10}`);
    return { name: item.name, tone, traces: traces(item, tone, at).flat().filter(Boolean) };
  });
const ofRuns = (traces, axes) => ({ series: series(runs, traces), overlays: true, ...axes });

const CHARTS = {
  loss: () =>
    ofRuns((run, tone, at) => [line(run.loss, tone), evaluations(run, tone), spikes(at, "loss")], { mayBeLog: true }),
  gradient: () => ofRuns((run, tone, at) => [line(run.gradient, tone), spikes(at, "gradient")], { mayBeLog: true }),
  rate: () => ofRuns((run, tone) => line(run.rate, tone), { y: { rangemode: "tozero", tickformat: "~s" } }),
  wait: () =>
    ofRuns((run, tone) => line(run.wait, tone), { y: { type: "log", tickformat: ".3~s", hoverformat: ".3~s", ticksuffix: "s" } }),
  sourceLoss: (run) => ({ series: series(ifSeveral(run.sources), (source, tone) => line(source.loss, tone)), mayBeLog: true }),
  evaluated: (run) => {
    const names = [...new Set([...run.sources, ...run.evaluated].map(({ name }) => name))]; // A source keeps its colour.
    const place = ({ name }) => names.indexOf(name);
    const sources = [...ifSeveral(run.evaluated)].sort((one, other) => place(one) - place(other));
    return { series: series(sources, (source, tone) => line(source.loss, tone), place), mayBeLog: true };
  },
  mixture: (run) => ({
    series: series(ifSeveral(run.sources), (source, tone) => [
      source.planned && { ...source.planned, ...stairs(`${tone}48`, 7), label: "planned" },
      line(source.actual, tone),
    ]),
    y: { rangemode: "tozero", tickformat: ".0%", hoverformat: ".1%" },
  }),
  lengths: (run) => ({
    series: series(run.sources, (source, tone) => [
      source.lengths && { ...source.lengths, ...stairs(tone, 1.5), fill: "tozeroy", fillcolor: `${tone}22` },
    ]),
    x: { type: "log", tickformat: "~s", fixedrange: true },
    y: { rangemode: "tozero", tickformat: ".0%", hoverformat: ".1%" },
  }),
};

function stairs(color, width) {
  return { mode: "lines", line: { color, width, shape: "hv" } };
}

// Where a point stands for several steps, a band behind their mean reaches from the lowest to the highest.
function line(curve, tone) {
  if (!curve) return [];
  const { x, y, low, high } = curve;
  const edge = { x, mode: "lines", line: { width: 0.5, color: `${tone}40` }, hoverinfo: "skip" };
  const mean = { x, y, mode: x.length < 20 ? "lines+markers" : "lines", line: { color: tone, width: 1.5 }, marker: { size: 5 } };
  if (!low) return [mean];
  return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${tone}30` }, mean];
}

function evaluations(run, tone) {
  if (!run.evaluation) return null;
  const { x, y } = run.evaluation;
  const color = ALONE ? colour("text") : tone;
  const marker = { symbol: "diamond", size: 8, color, line: { width: 1, color: colour("card") } };
  return { x, y, label: "evaluation", mode: x.length > 100 ? "lines" : "markers", marker, line: { color, width: 1.5, dash: "dot" } };
}

// The loss chart marks every spike: one of the gradient sits on the curve.
function spikes(at, chart) {
  const run = runs[at];
  const onCurve = ({ step }) => run[chart]?.y[run[chart].x.findIndex((x, i, xs) => x >= step || i === xs.length - 1)];
  const marks = run.spikes
    .map((spike, place) => ({ ...spike, place, isOwn: spike.chart === chart, isChosen: at === view.run && place === view.spike }))
    .filter((mark) => mark.isOwn || chart === "loss");
  if (!marks.length) return null;
  return {
    label: "spike",
    mode: "markers",
    cliponaxis: false,
    x: marks.map((mark) => mark.step),
    y: marks.map((mark) => (mark.isOwn && mark.value) || onCurve(mark)),
    customdata: marks.map((mark) => [at, mark.place]),
    marker: {
      size: marks.map((mark) => (mark.isChosen ? 15 : mark.isLarge ? 10 : 6)),
      color: colour("spike"),
      opacity: marks.map((mark) => (mark.isChosen || mark.isLarge ? 1 : 0.55)),
      line: { color: marks.map((mark) => colour(mark.isChosen ? "text" : "card")), width: 1.5 },
    },
  };
}

// Many would fence the curve in, so they then are short.
function restartLines({ restarts }, tone) {
  const line = { color: ALONE ? colour("faint") : tone, width: 1, dash: "3px,3px" };
  const y0 = restarts.length > 5 ? 0.93 : 0;
  return restarts.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0, y1: 1, layer: "below", line }));
}

// Plotly fits the y axis to all of a trace, so what lies outside the chosen steps is cut off, but for a point each side.
function zoomed(trace) {
  if (!view.steps || trace.line?.shape === "hv") return trace;
  const [from, to] = view.steps;
  const reach = trace.mode === "markers" ? 0 : 1;
  const isShown = (i) => (trace.x[i + reach] ?? trace.x[i]) >= from && (trace.x[i - reach] ?? trace.x[i]) <= to;
  return { ...trace, y: trace.y.map((y, i) => (isShown(i) ? y : null)) };
}

function draw(figure) {
  const chart = CHARTS[figure.dataset.chart](runs[view.run]);
  const drawn = chart.series.filter((each) => each.traces.length);
  const key = (each) => `${chart.overlays}/${each.name}`;
  const shown = drawn.filter((each) => !view.hidden.has(key(each)));
  const traces = shown.flatMap((each) =>
    each.traces.map((trace) => {
      const words = [!(chart.overlays && ALONE) && shortened(each.name), trace.label].filter(Boolean);
      const hovertemplate = chart.overlays && !trace.hoverinfo ? "step %{x}: %{y}" : "";
      return { ...(chart.x ? trace : zoomed(trace)), hovertemplate, name: escaped(words.join(" ")) || " " };
    }),
  );
  const restarts = shown.flatMap((each) => (chart.overlays ? restartLines(runs[chart.series.indexOf(each)], each.tone) : []));
  const axis = { minorloglabels: "complete", gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true };
  const layout = {
    margin: { l: 36, r: 10, t: 12, b: 26 },
    font: { family: "system-ui, sans-serif", size: 11, color: colour("faint") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    showlegend: false,
    shapes: restarts,
    hovermode: chart.overlays ? "closest" : "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") }, namelength: -1 },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must scroll the page.
    xaxis: { ...axis, showgrid: false, showline: true, hoverformat: ",d", ...(chart.x ?? { range: stepRange(chart) }) },
    yaxis: { ...axis, fixedrange: true, hoverformat: ".4~g", type: chart.mayBeLog && view.log ? "log" : "linear", ...chart.y },
  };
  const plot = figure.querySelector(".plot");
  const isNew = !plot.on;
  Plotly.react(plot, traces, layout, { displayModeBar: false, showTips: false, doubleClick: "autosize", responsive: true });
  if (isNew) listen(plot);
  figure.querySelector(".legend").replaceChildren(
    ...(chart.overlays && ALONE ? [] : drawn.map((each) => toggle(each, key(each)))),
    ...(figure.dataset.chart === "loss" ? signs(traces, restarts) : []),
  );
}

function stepRange(chart) {
  const spans = (chart.overlays ? runs : [runs[view.run]]).map((run) => run.steps);
  const [first, last] = [Math.min(...spans.map(([from]) => from)), Math.max(...spans.map(([, to]) => to))];
  const margin = (last - first) / 100 || 1;
  return view.steps ? [...view.steps] : [first - margin, last + margin];
}

function listen(plot) {
  plot.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) update({ steps: null });
    else if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) update({ steps: [...plot.layout.xaxis.range] });
  });
  plot.on("plotly_click", ({ points }) => {
    const [run, spike] = points.find((point) => point.customdata)?.customdata ?? [];
    if (spike === undefined) return;
    update({ run, spike });
    for (const shown of all(`[data-run="${run}"] :is([data-choice="${spike}"], [data-spike="${spike}"])`)) {
      shown.scrollIntoView({ block: "nearest", inline: "nearest" });
    }
  });
}

function legendEntry(tag, sign, tone, words) {
  const [entry, mark] = [document.createElement(tag), document.createElement("b")];
  mark.textContent = sign;
  mark.style.color = tone;
  entry.append(mark, words);
  return entry;
}

function toggle({ name, tone }, key) {
  const button = legendEntry("button", "●", tone, name);
  button.title = name;
  button.ariaPressed = !view.hidden.has(key);
  button.onclick = () => update(void (view.hidden.delete(key) || view.hidden.add(key)));
  return button;
}

function signs(traces, restarts) {
  const has = (label) => traces.some((trace) => trace.label === label);
  return [
    ALONE && legendEntry("span", "━", colour("c0"), "training"),
    traces.some((trace) => trace.fill) && legendEntry("span", "█", `${colour("c0")}40`, "lowest to highest"),
    has("evaluation") && legendEntry("span", "◆", colour("text"), "evaluation"),
    has("spike") && legendEntry("span", "●", colour("spike"), "spike"),
    restarts.length && legendEntry("span", "┊", colour("faint"), "restart"),
  ].filter(Boolean);
}

function update(change) {
  Object.assign(view, change);
  document.getElementById("reset").hidden = !view.steps;
  for (const tab of all("[data-tab]")) tab.ariaPressed = +tab.dataset.tab === view.run;
  for (const section of all("[data-run]")) section.hidden = +section.dataset.run !== view.run;
  for (const choice of all("[data-choice]")) choice.ariaPressed = +choice.dataset.choice === view.spike;
  for (const article of all("[data-spike]")) article.hidden = +article.dataset.spike !== view.spike;
  const figures = all("figure").filter((figure) => !figure.closest("[data-run][hidden]"));
  // The empty ones go first, since the others then grow.
  for (const figure of figures) figure.hidden = !CHARTS[figure.dataset.chart](runs[view.run]).series.some((each) => each.traces.length);
  figures.filter((figure) => !figure.hidden).forEach(draw);
}

for (const tab of all("[data-tab]")) tab.onclick = () => update({ run: +tab.dataset.tab, spike: 0 });
for (const choice of all("[data-choice]")) choice.onclick = () => update({ spike: +choice.dataset.choice });
document.getElementById("reset").onclick = () => update({ steps: null });
document.getElementById("log").onchange = (event) => update({ log: event.target.checked });
matchMedia("(prefers-color-scheme: dark)").onchange = () => update();
update();
