// The filters of the task and episode tables. The form is never replaced, so it keeps its focus and typed text.

import { findElement, updateSelect } from "./dom.js";
import { makeLink, makeUnfilteredLink, navigateTo } from "./state.js";

const OUTCOMES = [{ name: "1", label: "Correct" }, { name: "0", label: "Incorrect" }];
const makeOption = ({ name, label = name }) => [name, label];
const form = findElement("form");
let appliedHash = null;

function applyFilters(event) {
  event.preventDefault();
  if (!form.reportValidity()) return;
  navigateTo(makeLink(Object.fromEntries(new FormData(form))));
  appliedHash = location.hash;
}

form.addEventListener("change", applyFilters);
form.addEventListener("submit", applyFilters);
// The search box's clear button fires no `change` event.
form.elements.search.addEventListener("input", (event) => event.target.value || applyFilters(event));

// After a navigation that the form caused, the user may already be typing in another input.
export function updateFilterInputs(state) {
  if (location.hash === appliedHash) return;
  appliedHash = null;
  for (const input of form.querySelectorAll("input")) {
    const value = state[input.name] ?? "";
    input.value = input.type === "number" && Number.isNaN(+value) ? "" : value;
  }
}

export function updateFilterOptions(run, state) {
  function updateChoices(name, rows, minCount) {
    const select = form.elements[name];
    const options = [["", `Any ${select.ariaLabel.toLowerCase()}`], ...rows.map(makeOption)];
    updateSelect(select, options, state[name] ?? "");
    select.hidden = rows.length < minCount && !state[name];
  }
  form.hidden = !["tasks", "episodes"].includes(state.view);
  updateChoices("label", run.labels, 1);
  updateChoices("correct", run.success_rate == null ? [] : OUTCOMES, 1);
  updateChoices("domain", run.domains, 2);
  updateChoices("stop_reason", run.stop_reasons, 0);
  findElement("#step-range").hidden = !run.metrics;
  findElement("#reward-range").hidden = run.reward == null;
  form.querySelector("a").href = makeUnfilteredLink({ view: state.view });
}
