// The charts of a training run. `series` maps the names of metrics to their labels.

import { formatPercent, formatTenths } from "./dom.js";

const SCORE_CHARTS = [
  {
    title: "Held-out score",
    hint: "Dashed: constant-answer baseline. Shaded: 95% interval.",
    series: { reward: "reward", "pass@1": "pass@1", guess_reward: "guesses", "guess_pass@1": "guess@1" },
    isHeldOut: true,
  },
  {
    title: "Training reward",
    hint: "On each step's tasks. Track this; the loss stays near 0.",
    series: { reward: "episode", first_attempt_reward: "first attempt", success_rate: "correct" },
  },
  { title: "Teacher KL", hint: "The divergence that distillation lowers.", series: { teacher_kl: "nats/token" } },
];
const LABEL_CHARTS = [
  { title: "Held-out reward by label", metric: "reward", isHeldOut: true },
  { title: "Held-out pass@1 by label", metric: "pass@1", isHeldOut: true },
  { title: "Training reward by label", metric: "reward" },
  { title: "Training success by label", metric: "success_rate", format: formatPercent },
];
const HEALTH_CHARTS = [
  {
    title: "Valid completions",
    hint: "The fractions that are well formed, and truncated.",
    series: { valid_rate: "valid", cut_rate: "truncated" },
    format: formatPercent,
  },
  {
    title: "Groups with signal",
    hint: "Their scores differ. The others have zero advantage.",
    series: { signal_rate: "groups" },
    format: formatPercent,
  },
  { title: "Entropy", hint: "Near 0, the model has stopped exploring.", series: { entropy: "nats/token" } },
  {
    title: "Log-probability gap",
    hint: "Between sampler and learner. Under 0.05 is rounding error.",
    series: { logprob_gap: "per token" },
    kind: "plain",
  },
  {
    title: "Staleness",
    hint: "The age of a step's oldest token.",
    series: { staleness: "versions" },
    kind: "plain",
    isInteger: true,
  },
  { title: "Throughput", hint: "Sampled tokens over total step time.", series: { tokens_per_second: "tokens/s" } },
  {
    title: "Step time by phase",
    hint: "Seconds, excluding checkpoints and evaluations. Env: waiting for environments.",
    series: {
      sample_seconds: "sample",
      env_wait_seconds: "env",
      learn_seconds: "learn",
      sync_seconds: "sync",
      other_seconds: "other",
    },
    kind: "stack",
    format: formatTenths,
  },
];
const SFT_CHARTS = [
  { title: "Training loss", hint: "On each step's batch, before its update.", series: { loss: "nats/token" } },
  {
    title: "Held-out loss",
    hint: "If it rises while the training loss falls, the model overfits.",
    series: { loss: "nats/token" },
    isHeldOut: true,
  },
  { title: "Gradient norm", hint: "Before clipping.", series: { grad_norm: "norm" } },
  { title: "Throughput", hint: "The conversations' tokens over step time.", series: { tokens_per_second: "tokens/s" } },
];

// A constant-answer baseline is dashed, in the color of its score.
function makeCurves({ series, isHeldOut, kind = isHeldOut ? "dots" : "smooth" }, { metrics, evaluations }) {
  return Object.entries(series).map(([name, label]) => ({
    name,
    label,
    points: isHeldOut ? evaluations : metrics,
    colorIndex: Object.keys(series).indexOf(name.replace(/^guess_/, "")),
    kind: name.startsWith("guess_") ? "dashed" : kind,
    band: isHeldOut && name === "reward" ? ["reward_low", "reward_high"] : null,
  }));
}

// Return the options of each chart for `run`, with its `curves`. Those may have no points.
export function listCharts({ metrics, ...fields }) {
  const splitWait = (point) => ({ ...point, sample_seconds: point.wait_seconds - (point.env_wait_seconds ?? 0) });
  const run = { ...fields, metrics: metrics.map(splitWait) };
  const names = [...new Set([...run.metrics, ...run.evaluations].flatMap(Object.keys))].sort();
  const labels = [...new Set(names.flatMap((name) => name.match(/^env\/([^/]+)\//)?.[1] ?? []))];
  const labelCharts = LABEL_CHARTS.map((chart) => ({
    ...chart,
    hint: "One curve for each environment of the mixture.",
    series: Object.fromEntries(labels.map((label) => [`env/${label}/${chart.metric}`, label])),
  }));
  function makeTermChart(name) {
    const curves = [false, true].flatMap((isHeldOut) =>
      makeCurves({ series: { [name]: isHeldOut ? "held out" : "training" }, isHeldOut }, run),
    );
    curves[1].colorIndex = 1;
    return { title: `Term: ${name.slice("reward/".length)}`, hint: "The mean unweighted value.", curves };
  }
  const addCurves = (chart) => ({ ...chart, curves: makeCurves(chart, run) });
  if (run.command === "sft") return SFT_CHARTS.map(addCurves);
  return [
    ...[...SCORE_CHARTS, ...labelCharts].map(addCurves),
    ...names.filter((name) => name.startsWith("reward/")).map(makeTermChart),
    ...HEALTH_CHARTS.map(addCurves),
  ];
}
