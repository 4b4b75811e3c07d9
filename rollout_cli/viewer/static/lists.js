// The tables of tasks and of episodes.

import { formatCount, formatPercent, formatScore, formatTenths, getSignClass, h, markPhrase } from "./dom.js";
import { fetchJson, makeLink, navigateTo, renderLink, renderTab } from "./state.js";

const formatText = (value) => value ?? "";
const renderReward = (value) => h("span", { class: getSignClass(value) }, formatScore(value));
const renderCompletions = (texts) => texts.map((text) => h("code", {}, text || " "));
// A column is [field, heading, formatter, CSS class].
const TASK_COLUMNS = [
  ["task", "Task", formatText, "name"],
  ["label", "Label", formatText, "name"],
  ["domain", "Domain", formatText, "name"],
  ["difficulty", "Difficulty", formatText, "name"],
  ["episodes", "Episodes", formatCount],
  ["step", "Last step", formatCount],
  ["reward", "Reward", renderReward],
  ["correct", "Correct", formatPercent],
  ["first_attempt_reward", "First attempt", renderReward],
  ["valid_rate", "Valid", formatPercent],
  ["turns", "Turns", formatTenths],
  ["tokens", "Tokens", formatCount],
  ["prompt", "Prompt", formatText, "preview"],
];
const EPISODE_COLUMNS = [
  ["step", "Step", formatCount],
  ["task", "Task", formatText, "name"],
  ["label", "Label", formatText, "name"],
  ["reward", "Reward", renderReward],
  ["correct", "Correct", (value) => ["no", "yes"][value] ?? "–"],
  ["stop_reason", "Stop", formatText, "name"],
  ["turns", "Turns", formatCount],
  ["tokens", "Tokens", formatCount],
  ["prompt", "Prompt", formatText, "preview"],
  ["completions", "Completions", renderCompletions, "preview"],
  ["excerpt", "Match", (text, state) => markPhrase(text, state.search), "preview"],
];
const UNSORTABLE_FIELDS = ["stop_reason", "prompt", "completions", "excerpt"];

function renderScopeTabs(matchCounts, { scope = "completions" }) {
  const tabs = Object.entries(matchCounts).map(([name, count]) =>
    renderTab(`${name} (${formatCount(count)})`, name === scope, () => makeLink({ scope: name })),
  );
  return h("nav", { class: "muted" }, "Matches in: ", tabs);
}

export function renderPager({ total, page_size: size }, offset, pluralNoun, offsetKey) {
  const renderPageLink = (label, start) =>
    start >= 0 && start < total && h("a", { href: makeLink({ [offsetKey]: start }) }, label);
  const range = total > size ? `${formatCount(offset + 1)} to ${formatCount(Math.min(total, offset + size))} of ` : "";
  const summary = `${range}${formatCount(total)} ${total === 1 ? pluralNoun.slice(0, -1) : pluralNoun}`;
  const links = [renderPageLink("Previous", offset - size), renderPageLink("Next", offset + size)];
  return h("p", { class: "pager" }, h("span", {}, summary), links);
}

async function renderTable(path, columns, state, getRowLink) {
  const page = await fetchJson(path, state);
  const visibleColumns = columns.filter(([name]) => page.rows.some((row) => row[name] != null));
  const { sort = "step", order = "desc" } = state;
  function renderHeading([name, label, , className]) {
    const nextOrder = name === sort ? (order === "desc" ? "asc" : "desc") : className ? "asc" : "desc";
    const arrow = name === sort && (order === "desc" ? " ↓" : " ↑");
    const sortLink = renderLink(() => makeLink({ sort: name, order: nextOrder }), {}, label, arrow);
    return h("th", { class: className }, UNSORTABLE_FIELDS.includes(name) ? label : sortLink);
  }
  function renderRow(row) {
    const link = renderLink(() => getRowLink(row), { title: row.task }, row.task);
    const renderCell = ([name, , format, className]) =>
      h("td", { class: className }, name === "task" ? link : format(row[name], state));
    const onclick = (event) => event.target.closest("a") || navigateTo(getRowLink(row));
    return h("tr", { onclick }, visibleColumns.map(renderCell));
  }
  const head = h("thead", {}, h("tr", {}, visibleColumns.map(renderHeading)));
  const pager = renderPager(page, +(state.offset ?? 0), path, "offset");
  const style = { "--short-column-count": visibleColumns.filter((column) => column[3] !== "preview").length };
  return h(
    "div",
    {},
    h("div", { class: "title" }, pager, page.match_counts && renderScopeTabs(page.match_counts, state)),
    h("table", { class: "list", style }, head, h("tbody", {}, page.rows.map(renderRow))),
  );
}

export const renderTasks = (_, state) =>
  renderTable("tasks", TASK_COLUMNS, state, ({ task }) =>
    makeLink({ view: "episodes", task, sort: null, order: null }),
  );

export const renderEpisodes = (_, state) =>
  renderTable("episodes", EPISODE_COLUMNS, state, ({ file, line }) => makeLink({ view: "group", file, line }));
