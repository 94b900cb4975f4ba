// The sections of report.html, drawn with the functions of page.html.
"use strict";
const job = data, curves = new Map(Object.entries(job.curves));
const MAIN = mainNames([...curves.keys()]); // any other is under "More curves"
const within = prefix => [...curves].filter(([name]) => name.startsWith(prefix))
  .map(([name, curve]) => ({...curve, label: name.slice(prefix.length)}));

const SETS = setsOf([...curves.keys()]);

function curve(name) {
  const held = SETS.map((set, i) => ({...curves.get(set.prefix + name), label: set.label, index: i + 1, dashed: true}))
    .filter(line => line.steps);
  return chart(name, titleOf(name), [{...curves.get(name), index: 0}, ...held], job.step,
    held.length > 0 && html("div", {class: "row"}, key(0, "training"), held.map(line => key(line.index, line.label))));
}

function heading() {
  const share = job.steps ? 100 * job.step / job.steps : 0;
  return html("header", {},
    html("div", {class: "row"}, html("h1", {}, `Baton · ${job.task}`),
      html("span", {class: `state ${job.state}`}, job.state),
      html("span", {}, `step ${number(job.step)} of ${number(job.steps)}`),
      html("span", {class: "faint last"}, `as of ${new Date(1000 * job.written).toLocaleString()}`)),
    html("div", {class: `bar thin ${job.state}`}, html("div", {style: `width: ${share}%`})));
}

function synopsis() {
  return section("job", "The job",
    html("dl", {class: "card"},
      (job.synopsis ?? []).flatMap(([label, text]) => [html("dt", {}, label), html("dd", {}, text)])));
}

function warnings() {
  const all = [...job.failure ? [{message: `stopped: ${job.failure}`}] : [], ...job.warnings];
  return all.length > 0 && section("warnings", "Warnings", all.map(warning =>
    html("div", {class: "card warning"},
      html("h3", {}, warning.step > 0 && `Step ${number(warning.step)}: `, warning.message),
      warning.hint && html("p", {}, warning.hint))));
}

function mainCurves() {
  return job.steps > 1 && MAIN.length > 0 &&
    section("curves", "Curves", html("div", {class: "grid"}, MAIN.map(curve)));
}

function moreCurves() {
  const names = [...curves.keys()].filter(name => !name.includes("/") && !MAIN.includes(name));
  return job.steps > 1 && names.length > 0 && html("details", {id: "more"},
    html("summary", {}, "More curves"), html("div", {class: "grid"}, names.map(curve)));
}

function timeSplit() {
  const phases = within("seconds/").map((phase, index) => ({...phase, index, seconds: mean(phase.values)}));
  const total = phases.find(phase => phase.label === "total");
  const spent = phases.filter(phase => phase !== total && phase.seconds >= total.seconds / 1000);
  return total && section("time", "Where a step's time goes", html("div", {class: "card"},
    html("div", {class: "bar"}, spent.map(phase =>
      html("div", {style: `${colour(phase.index)} flex: ${1000 * phase.seconds / total.seconds}`}))),
    html("div", {class: "row"},
      spent.map(phase => key(phase.index, `${phase.label} ${(100 * phase.seconds / total.seconds).toFixed(1)}%`)),
      html("span", {class: "last"}, `${duration(total.seconds)} on average`))));
}

function evaluationTable(set) {
  const columns = within(set.prefix).filter(({label}) =>
    setOf(set.prefix + label, SETS) === set && !/^(rows|unrewarded|reward_std)/.test(label));
  const steps = [...new Set(columns.flatMap(column => column.steps))].sort((a, b) => a - b);
  const cell = (column, step) => column.steps.includes(step) ? number(column.values[column.steps.indexOf(step)]) : "";
  return html("div", {class: "card scroll"}, set.name && html("h3", {}, set.name),
    html("table", {},
      html("tr", {}, html("th", {}, "step"), columns.map(column => html("th", {}, column.label))),
      steps.map(step => html("tr", {}, html("td", {}, number(step)),
        columns.map(column => html("td", {}, cell(column, step)))))));
}

const evaluation = () => SETS.length > 0 && section("evaluation", "Evaluation", SETS.map(evaluationTable));

const conversation = spans => html("pre", {class: "completion conversation"},
  spans.map(span => html(span.trained ? "mark" : "span", {}, span.text)));

function sample(line) {
  return !line ? html("div", {}) : html("article", {class: "card"},
    html("div", {class: "row"}, html("h3", {}, `Step ${number(line.step)}`),
      line.branch > 0 && html("span", {class: "faint"}, `branch ${line.branch}`),
      line.spans && html("span", {class: "faint"}, "trained tokens are marked"),
      line.finish === "length" && html("span", {class: "faint"}, "hit the length limit"),
      line.reward !== null && html("span", {class: "last"}, `reward ${number(line.reward)}`)),
    html("pre", {class: "prompt"}, line.prompt),
    line.spans ? conversation(line.spans) : html("pre", {class: "completion"}, line.completion));
}

function samples() {
  const both = job.late.length > 0, length = Math.max(job.early.length, job.late.length);
  return length > 0 && section("samples", both ? "Samples, early and late" : "Samples",
    Array.from({length}, (_, i) =>
      html("div", {class: "pair"}, sample(job.early[i]), both && sample(job.late[i]))));
}

document.title = `${job.task}: ${job.state}, step ${job.step} · Baton`;
fill(document.body, {},
  [heading(), warnings(), mainCurves(), timeSplit(), evaluation(), samples(), synopsis(), moreCurves()]);

// The address remembers the open section over a reload, which waits while text is selected.
const more = document.getElementById("more");
if (more) {
  more.open = location.hash === "#all";
  more.ontoggle = () => history.replaceState(null, "", more.open ? "#all" : "#");
}
if (job.state === "running")
  setInterval(() => getSelection().isCollapsed && location.reload(), 15000);
