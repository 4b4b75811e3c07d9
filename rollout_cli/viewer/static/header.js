// The page's header: the tabs, and the choice of a run and of its training episodes or one of its evaluations.

import { listEvaluations } from "./comparison.js";
import { findElement, formatSource, updateSelect } from "./dom.js";
import { getState, makeLink, navigateTo, renderTab } from "./state.js";

const [runSelect, sourceSelect] = ["#run", "#source"].map(findElement);

// The filters remain, except the steps, which an evaluation lacks. A group is replaced by its task's episodes.
function selectEpisodes(run, source) {
  const task = findElement("[data-task]")?.dataset.task;
  const changes = getState().view === "group" ? { view: "episodes", task, file: null, line: null } : {};
  navigateTo(makeLink({ ...changes, run, source, from_step: null, to_step: null }));
}
runSelect.addEventListener("change", () => selectEpisodes(runSelect.value, null));
sourceSelect.addEventListener("change", () => selectEpisodes(getState().run, sourceSelect.value));

export function updateHeader({ name, model, runs, sources }, { view, run, source = "" }) {
  const tabs = { overview: "Overview", tasks: "Tasks", episodes: "Episodes" };
  if (runs.length > 1) tabs.runs = "Compare runs";
  if (listEvaluations(runs).length > 1) tabs.changes = "Compare tasks";
  // After an invalid link, the tabs lead to a valid page.
  const changes = { run: runs[run] && run, source: sources.includes(source) ? source : null, sort: null, order: null };
  const renderViewTab = ([tab, label]) => renderTab(label, tab === view, () => makeLink({ ...changes, view: tab }));
  const isComparison = ["runs", "changes", "pair"].includes(view);
  document.title = `${name} · rollout view`;
  findElement("h1").textContent = runs.length > 1 ? `${runs.length} runs` : name;
  findElement("header nav").replaceChildren(...Object.entries(tabs).map(renderViewTab));
  findElement("#model").textContent = isComparison ? null : model;
  updateSelect(runSelect, runs.map((item, index) => [String(index), item.name]), run ?? "0");
  const evaluations = sources.map((item) => [item, `Held out, ${formatSource(item)}`]);
  updateSelect(sourceSelect, [["", "Training"], ...evaluations], source);
  runSelect.hidden = isComparison || runs.length < 2;
  sourceSelect.hidden = isComparison || !sources.length;
}
