// Comparisons of several runs' curves and settings, and of two evaluations' tasks.

import { renderChart } from "./chart.js";
import { listCharts } from "./curves.js";
import { formatCount, formatScore, formatSigned, formatSource, getSignClass, h, updateSelect } from "./dom.js";
import { findSharedPrompt, renderEpisode, renderSharedPrompt } from "./group.js";
import { renderPager } from "./lists.js";
import { fetchJson, makeLink, navigateTo, renderTab } from "./state.js";

// Each axis is the cumulative sum of a metric.
const AXIS_METRICS = { step: null, seconds: "step_seconds", "sampled tokens": "sampled_tokens" };

function addAxis({ metrics, evaluations }, axis) {
  if (!AXIS_METRICS[axis]) return { metrics, evaluations };
  let total = 0;
  const points = metrics.map((point, index) => {
    total += (point[AXIS_METRICS[axis]] ?? 0) * (point.step - (metrics[index - 1]?.step ?? 0));
    return { ...point, [axis]: total };
  });
  const getTotal = (step) => points.findLast((point) => point.step <= step)?.[axis] ?? 0;
  return { metrics: points, evaluations: evaluations.map((point) => ({ ...point, [axis]: getTotal(point.step) })) };
}

// Each metric gets a chart, with a curve for each run.
function renderOverlays(runs, axis) {
  const curves = runs.flatMap((run, colorIndex) =>
    listCharts({ ...run, ...addAxis(run, axis) }).flatMap((chart) =>
      chart.curves
        .filter((curve) => curve.kind !== "dashed")
        .map((curve) => ({
          ...curve,
          title: chart.curves.length > 1 ? `${chart.title}: ${curve.label}` : chart.title,
          chart,
          kind: curve.kind === "stack" ? "smooth" : curve.kind,
          label: run.name,
          colorIndex,
        })),
    ),
  );
  return [...Map.groupBy(curves, (curve) => curve.title)].map(([title, overlay]) =>
    renderChart({ ...overlay[0].chart, title, axis, hint: null }, overlay),
  );
}

function renderTable(headings, rows) {
  const head = h("thead", {}, h("tr", {}, headings.map((heading) => h("th", {}, heading))));
  return h("table", { class: "comparison" }, head, h("tbody", {}, rows));
}
const renderCells = (...cells) => cells.map((cell) => h("td", {}, cell));

export async function renderRunComparison(_, state) {
  const { runs, settings } = await fetchJson("comparison", {});
  const axis = Object.hasOwn(AXIS_METRICS, state.axis ?? "") ? state.axis : "step";
  const tabs = Object.keys(AXIS_METRICS).map((name) => renderTab(name, name === axis, () => makeLink({ axis: name })));
  const charts = renderOverlays(runs, axis);
  const rows = Object.entries(settings).map(([name, values]) =>
    h("tr", {}, renderCells(name, ...values.map((value) => value ?? "–"))),
  );
  return h(
    "div",
    {},
    charts.some(Boolean) && h("div", { class: "title" }, h("nav", { class: "muted" }, "Horizontal axis: ", tabs)),
    h("div", { class: "figures" }, charts),
    h("h2", { class: "section" }, rows.length ? "Settings that differ" : "No setting differs."),
    rows.length > 0 && renderTable(["Setting", ...runs.map((run) => run.name)], rows),
  );
}

// Return a [value, label] pair for each evaluation of `runs`. The value is "RUN_INDEX/SOURCE".
export const listEvaluations = (runs) =>
  runs.flatMap(({ name, evaluations }, index) =>
    evaluations.map((source) => [`${index}/${source}`, source ? `${name}: ${formatSource(source)}` : name]),
  );

// The defaults are the last evaluations of the first and the last run, or the first and the last of one run.
function selectEvaluations(options, state) {
  const values = options.map(([value]) => value);
  const lastOfFirstRun = values.findLast((value) => parseInt(value) === parseInt(values[0]));
  const defaultBefore = lastOfFirstRun === values.at(-1) ? values[0] : lastOfFirstRun;
  return [state.before ?? defaultBefore, state.after ?? values.at(-1)];
}

export async function renderTaskChanges(run, state) {
  const options = listEvaluations(run.runs);
  const [before, after] = selectEvaluations(options, state);
  const selects = Object.entries({ before, after }).map(([name, value]) => {
    const onchange = () => navigateTo(makeLink({ before, after, [name]: select.value }));
    const select = h("select", { "aria-label": name, onchange });
    updateSelect(select, options, value);
    return h("label", { class: "muted" }, `${name} `, select);
  });
  let changes;
  try {
    changes = await fetchJson("changes", { before, after, offset: state.offset });
  } catch (error) {
    // The menus remain, so that the user can select other evaluations.
    return h("div", {}, h("div", { class: "title" }, selects), h("p", { class: "notice" }, error.message));
  }
  function renderRow({ tasks, scores, change }) {
    const href = makeLink({ view: "pair", before, after, before_task: tasks[0], after_task: tasks[1] });
    const changeElement = h("span", { class: getSignClass(change) }, formatSigned(change));
    const onclick = (event) => event.target.closest("a") || navigateTo(href);
    return h("tr", { onclick }, renderCells(h("a", { href }, tasks[1]), ...scores.map(formatScore), changeElement));
  }
  function renderSide([side, { total, rows }]) {
    const headings = [`${side} (${formatCount(total)})`, "Before", "After", "Change"];
    return h("section", {}, renderTable(headings, rows.map(renderRow)));
  }
  const longerSide = Object.values(changes.sides).reduce((left, right) => (right.total > left.total ? right : left));
  const unpaired = changes.unpaired ? ` ${formatCount(changes.unpaired)} others are in only one evaluation.` : "";
  return h(
    "div",
    {},
    h(
      "div",
      { class: "title" },
      selects,
      h("span", { class: "muted" }, `By ${changes.score}, of ${formatCount(changes.paired)} common tasks.`, unpaired),
      longerSide.total > longerSide.page_size && renderPager(longerSide, +(state.offset ?? 0), "rows", "offset"),
    ),
    h("div", { class: "columns" }, Object.entries(changes.sides).map(renderSide)),
  );
}

export async function renderTaskPair({ runs }, state) {
  const labels = new Map(listEvaluations(runs));
  async function renderSide(side) {
    const [run, source] = (state[side] ?? "").split("/");
    const [episode] = (await fetchJson("episodes", { run, source, task: state[`${side}_task`] })).rows;
    if (!episode) throw new Error(`${side}_task must be the id of a task in the evaluation.`);
    const location = { run, source, file: episode.file, line: episode.line };
    const { rows, total } = await fetchJson("group", { ...location, group_offset: 0 });
    const sharedPrompt = findSharedPrompt(rows);
    const groupLink = h("a", { href: makeLink({ view: "group", ...location }, {}) }, `Open all ${total} episodes`);
    return h(
      "section",
      {},
      h("div", { class: "title" }, h("h2", {}, `${labels.get(state[side])} · ${episode.task}`), groupLink),
      renderSharedPrompt(sharedPrompt, {}),
      rows.map((row) => renderEpisode(row, sharedPrompt.length, {})),
    );
  }
  return h("div", { class: "columns" }, await Promise.all(["before", "after"].map(renderSide)));
}
