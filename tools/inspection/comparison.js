// The sections of the page that `inspect --html` writes, drawn with the functions of page.html.
"use strict";
const runs = data.runs.map((name, index) => ({name, index, curves: new Map(Object.entries(data.curves[index]))}));
const names = [...new Set(runs.flatMap(run => [...run.curves.keys()]))];
const lastStep = Math.max(...runs.flatMap(run => [...run.curves.values()].map(curve => curve.steps.at(-1))));
const SETS = setsOf(names);
const MAIN = [...new Set(runs.flatMap(run => mainNames([...run.curves.keys()])))]
  .flatMap(name => /^(completion_tokens|truncated_fraction)$/.test(name) ? [name] : [name, ...SETS.map(set => set.prefix + name)])
  .filter(name => names.includes(name));

// Once the colours have all been used, they come again dashed.
const isDashed = run => run.index >= COLOURS.length;
const label = run => key(run.index, isDashed(run) ? `${run.name} (dashed)` : run.name);

function overlay(name) {
  const lines = runs.filter(run => run.curves.has(name))
    .map(run => ({...run.curves.get(name), index: run.index, dashed: isDashed(run)}));
  return chart(name, titleOf(name, SETS), lines, lastStep);
}

function table(rows) {
  return html("div", {class: "card"}, html("table", {class: "runs"},
    html("tr", {}, html("th", {}), runs.map(run => html("th", {}, label(run)))),
    rows.map(cells => html("tr", {}, cells.map(cell => html("td", {}, cell))))));
}

const others = names.filter(name => !MAIN.includes(name) && (!name.includes("/") || /^eval\/([^/]+\/)?pass_at\//.test(name)));
document.title = `${runs.length} runs · Baton`;
fill(document.body, {}, [
  html("header", {}, html("h1", {}, "Baton · runs compared"), html("div", {class: "row"}, runs.map(label))),
  section("keys", "Keys that differ", data.keys.length ? table(data.keys) : html("p", {class: "faint"}, "None.")),
  MAIN.length > 0 && section("curves", "Curves", html("div", {class: "grid"}, MAIN.map(overlay))),
  section("results", "Results", html("p", {class: "faint"}, data.note), table(data.results)),
  others.length > 0 && html("details", {id: "more"},
    html("summary", {}, "More curves"), html("div", {class: "grid"}, others.map(overlay))),
]);
