// Routing between the views, and polling of an active run.

import { renderRunComparison, renderTaskChanges, renderTaskPair } from "./comparison.js";
import { findElement, formatCount } from "./dom.js";
import { updateFilterInputs, updateFilterOptions } from "./filters.js";
import { renderGroup } from "./group.js";
import { updateHeader } from "./header.js";
import { renderEpisodes, renderTasks } from "./lists.js";
import { renderOverview } from "./overview.js";
import { fetchJson, getState, makeLink, navigateTo } from "./state.js";

const VIEWS = {
  overview: renderOverview,
  tasks: renderTasks,
  episodes: renderEpisodes,
  group: renderGroup,
  runs: renderRunComparison,
  changes: renderTaskChanges,
  pair: renderTaskPair,
};
const POLL_INTERVAL_MS = 2000;
const MAX_CLICK_MS = 1000;
const [errorBanner, newButton, content] = ["#error", "#new-episodes", "#content"].map(findElement);
// The state of each history entry that is not in its URL. `maxId` selects the snapshot of the index that it shows.
const historyEntries = new Map();
let entry = null;
let run = null;
let renderedRun = null;
let latestUpdateId = 0;
let pendingClick = null;

function restorePosition() {
  scrollTo(0, entry.scrollY ?? 0);
  const openedLink = [...content.querySelectorAll("tbody a")].find((link) => link.hash === entry.nextHash);
  openedLink?.closest("tr").classList.add("selected");
  openedLink?.focus({ preventScroll: true });
  const episode = entry.scrollY == null && findElement("article.selected");
  const target = episode && (episode.querySelector("mark") ?? episode);
  if (target && target.getBoundingClientRect().top > innerHeight * 0.8) target.scrollIntoView();
}

// Only the curves are updated in place. New rows would shift a table or a group, so they are counted instead.
async function updateContent(state, hasNavigated, isCurrent) {
  const isLive = ["overview", "runs"].includes(state.view);
  const query = { ...state, max_id: (entry.maxId ??= run.max_id) };
  if (hasNavigated || isLive || !errorBanner.hidden) {
    const element = await VIEWS[state.view](run, query);
    await pendingClick;
    if (!isCurrent()) return;
    content.replaceChildren(element);
    if (hasNavigated) restorePosition();
  }
  const groupId = findElement("[data-group-id]")?.dataset.groupId;
  const hasNewRows = ["tasks", "episodes", "group"].includes(state.view) && run.max_id > entry.maxId;
  const counts = hasNewRows ? await fetchJson("new_counts", { ...query, group_id: groupId }) : {};
  if (isCurrent()) updateNewButton(counts, groupId);
}

function updateNewButton({ matching, in_group: inGroup }, groupId) {
  newButton.hidden = !(inGroup || matching);
  const suffix = inGroup ? "in this group" : matching === 1 ? "episode" : "episodes";
  newButton.textContent = `${formatCount(inGroup || matching)} new ${suffix}`;
  newButton.onclick = () => {
    if (groupId && !inGroup) return navigateTo(makeLink({ view: "episodes", file: null, line: null }));
    Object.assign(entry, { maxId: null, scrollY });
    updatePage({ hasNavigated: true });
  };
}

async function updatePage({ hasNavigated }) {
  const updateId = ++latestUpdateId;
  const isCurrent = () => updateId === latestUpdateId;
  const state = getState();
  let failure = null;
  content.setAttribute("aria-busy", hasNavigated);
  try {
    const latestRun = await fetchJson("run", { run: state.run, source: state.source, known_version: run?.version });
    if (!isCurrent()) return;
    run = latestRun ?? run;
    if (!Object.hasOwn(VIEWS, state.view ?? "")) state.view = run.runs.length > 1 ? "runs" : "overview";
    if (hasNavigated || run !== renderedRun || !errorBanner.hidden) {
      updateFilterOptions(run, state);
      await pendingClick;
      if (!isCurrent()) return;
      updateHeader((renderedRun = run), state);
      await updateContent(state, hasNavigated, isCurrent);
    }
  } catch (error) {
    failure = error;
    run ??= await fetchJson("run", {}).catch(() => null);
  }
  if (!isCurrent()) return;
  if (failure && hasNavigated) {
    content.replaceChildren();
    if (run) updateHeader(run, state);
  }
  errorBanner.textContent = failure?.message;
  errorBanner.hidden = !failure;
  content.setAttribute("aria-busy", false);
  setTimeout(() => isCurrent() && updatePage({ hasNavigated: false }), POLL_INTERVAL_MS);
}

function handleNavigation() {
  const previousEntry = entry;
  if (!historyEntries.has(history.state)) {
    // The pages of one table share a snapshot, so that no row is repeated or skipped.
    const firstPageLink = makeLink({});
    const isSameTable = "offset" in getState() && previousEntry?.firstPageLink === firstPageLink;
    history.replaceState(Math.random(), "");
    historyEntries.set(history.state, { firstPageLink, maxId: isSameTable ? previousEntry.maxId : null });
  }
  entry = historyEntries.get(history.state);
  if (previousEntry && previousEntry !== entry) Object.assign(previousEntry, { scrollY, nextHash: location.hash });
  newButton.hidden = true;
  updateFilterInputs(getState());
  updatePage({ hasNavigated: true });
}

// The browser drops a click if its target is replaced while the button is down.
addEventListener("pointerdown", (event) => {
  if (!event.target.closest("a, tr, svg")) return;
  pendingClick = new Promise((resolve) => {
    addEventListener("click", () => setTimeout(resolve), { once: true });
    setTimeout(resolve, MAX_CLICK_MS);
  });
});
history.scrollRestoration = "manual";
addEventListener("hashchange", handleNavigation);
handleNavigation();
