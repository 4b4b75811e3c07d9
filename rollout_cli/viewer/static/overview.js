// A dump's totals, and a training run's curves.

import { renderChart } from "./chart.js";
import { listCharts } from "./curves.js";
import { formatCount, formatPercent, formatScore, formatTenths, h } from "./dom.js";
import { makeUnfilteredLink, navigateTo } from "./state.js";

function renderCharts({ command, metrics, evaluations, steps_per_point: stepsPerPoint }) {
  const points = metrics.map((point) => ({
    ...point,
    other_seconds: Math.max(0, point.step_seconds - point.wait_seconds - point.learn_seconds - point.sync_seconds),
  }));
  const openStep = (step) =>
    navigateTo(makeUnfilteredLink({ view: "episodes", from_step: step - stepsPerPoint + 1, to_step: step }));
  const openEvaluation = (step) =>
    navigateTo(makeUnfilteredLink({ view: "episodes", source: `step-${String(step).padStart(6, "0")}` }));
  return listCharts({ command, metrics: points, evaluations }).map((chart) =>
    renderChart(chart, chart.curves, command === "sft" ? undefined : chart.isHeldOut ? openEvaluation : openStep),
  );
}

function renderHistogram(title, bins, total, formatLabel, getFilters) {
  const renderBar = (bin) =>
    h(
      "a",
      { class: "bar", href: makeUnfilteredLink({ view: "episodes", ...getFilters(bin) }) },
      h("span", {}, formatLabel(bin)),
      h("i", { style: { width: `${(100 * bin.count) / total}%` } }),
      h("span", {}, formatCount(bin.count)),
    );
  return bins.length > 0 && h("figure", {}, h("h2", {}, title), bins.map(renderBar));
}

export function renderOverview(run) {
  const renderTile = (label, value) => value !== "–" && h("div", {}, h("b", {}, value), label);
  const hasEpisodes = run.command !== "sft";
  const renderNotice = (...text) => h("p", { class: "notice" }, text);
  const getRewardFilters = ({ min_reward, max_reward }) => ({ min_reward, max_reward });
  const formatRewardRange = (bin) => [...new Set([bin.min_reward, bin.max_reward].map(formatScore))].join(" to ");
  const getStopFilter = ({ name }) => ({ stop_reason: name });
  return h(
    "div",
    {},
    h(
      "div",
      { class: "tiles" },
      run.metrics && renderTile("steps", `${formatCount(run.steps)} of ${formatCount(run.last_step)}`),
      hasEpisodes && renderTile("episodes", formatCount(run.episodes)),
      hasEpisodes && renderTile("tasks", formatCount(run.tasks)),
      renderTile("mean reward", formatScore(run.reward)),
      renderTile("correct", formatPercent(run.success_rate)),
      renderTile("valid completions", formatPercent(run.valid_rate)),
      renderTile("turns per episode", formatTenths(run.turns)),
      renderTile("tokens per episode", formatCount(run.tokens)),
    ),
    hasEpisodes && !run.episodes && renderNotice("No episode is stored yet. This page updates automatically."),
    run.notices?.map(({ message, fragment }) => {
      const href = makeUnfilteredLink(Object.fromEntries(new URLSearchParams(fragment)));
      return renderNotice(message, " ", h("a", { href }, "Examples"));
    }),
    run.failure_count > 0 &&
      renderNotice(formatCount(run.failure_count), " episodes failed on infrastructure errors. Last: ", run.last_error),
    run.parse_errors.map((file) => renderNotice(`Skipped ${formatCount(file.count)} invalid line(s). `, file.message)),
    run.scores && h("figure", {}, h("h2", {}, "Scores"), h("pre", {}, run.scores)),
    h(
      "div",
      { class: "figures" },
      run.metrics && renderCharts(run),
      renderHistogram("Episodes by reward", run.reward_bins, run.episodes, formatRewardRange, getRewardFilters),
      renderHistogram("Episodes by stop reason", run.stop_reasons, run.episodes, (bin) => bin.name, getStopFilter),
      renderHistogram("Episodes by label", run.labels, run.episodes, (bin) => bin.name, (bin) => ({ label: bin.name })),
    ),
  );
}
