// SVG charts of metrics over steps.

import { formatCompact, formatCount, h, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [420, 150, 42, 12, 8, 20];
const DASHED_STYLE = { opacity: 0.55, "stroke-dasharray": "3 3" };

function computeTicks(low, high, maxCount, minSpacing = 0) {
  const rawSpacing = Math.max((high - low) / maxCount, minSpacing) || 1 / maxCount;
  const unit = 10 ** Math.floor(Math.log10(rawSpacing));
  const spacing = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rawSpacing * 0.999);
  const firstIndex = Math.floor(low / spacing);
  const length = Math.max(2, Math.ceil(high / spacing - 1e-9) - firstIndex + 1);
  return Array.from({ length }, (_, index) => (firstIndex + index) * spacing);
}

function computeMovingAverage(pairs) {
  const radius = Math.round(pairs.length / 20);
  return pairs.map(([step], index) => {
    const neighbors = pairs.slice(Math.max(0, index - radius), index + radius + 1);
    return [step, neighbors.reduce((sum, pair) => sum + pair[1], 0) / neighbors.length];
  });
}

// The first colors follow the theme. The others are spread over the hues by the golden angle.
const getColor = (index) => (index < 4 ? `var(--series-${index})` : `oklch(0.65 0.17 ${(137.5 * index + 130) % 360})`);

// A curve plots the metric `name` of `points`, and has a `label`, a `colorIndex`, and optionally a `band` between two
// other metrics. Its `kind` is "smooth", "plain", "dots", "dashed" or "stack". `onSelect` receives a clicked step.
export function renderChart({ title, hint, format = formatCompact, isInteger, axis = "step" }, allCurves, onSelect) {
  const curves = allCurves
    .map((curve) => ({ ...curve, points: curve.points.filter((point) => Number.isFinite(point[curve.name])) }))
    .filter((curve) => curve.points.length);
  if (!curves.length) return null;
  const getPairs = (points, ...names) =>
    points.map((point) => [point[axis], names.reduce((sum, name) => sum + point[name], 0)]);
  curves.forEach((curve, index) => {
    const { points, name, kind, band, colorIndex } = curve;
    const lowerNames = kind === "stack" ? curves.slice(0, index).map((lowerCurve) => lowerCurve.name) : [];
    const edgeNames = kind === "stack" ? [lowerNames, [...lowerNames, name]] : (band ?? []).map((edge) => [edge]);
    const [lowerEdge = [], upperEdge = []] = edgeNames.map((names) => getPairs(points, ...names));
    curve.line = getPairs(points, name);
    curve.area = [...lowerEdge, ...upperEdge.toReversed()].filter((pair) => !Number.isNaN(pair[1]));
    curve.style = { color: getColor(colorIndex), ...(kind === "dashed" && DASHED_STYLE) };
  });
  const values = curves.flatMap(({ line, area }) => [...line, ...area].map((pair) => pair[1]));
  const yTicks = computeTicks(Math.min(0, ...values), Math.max(0, ...values), 4, isInteger ? 1 : 0);
  const lastX = Math.max(...curves.map((curve) => curve.line.at(-1)[0]));
  const maxX = lastX || 1;
  const scaleX = (x) => LEFT + (x / maxX) * (WIDTH - LEFT - RIGHT);
  const scaleY = (value) => TOP + ((yTicks.at(-1) - value) / (yTicks.at(-1) - yTicks[0])) * (HEIGHT - TOP - BOTTOM);
  const formatPoints = (line) => line.map(([x, value]) => `${scaleX(x)},${scaleY(value)}`).join(" ");

  function renderCurve({ line, area, style, kind = "smooth" }) {
    const polygon = svg("polygon", { class: kind === "stack" ? "area" : "band", points: formatPoints(area) });
    if (kind === "stack") return svg("g", { style }, polygon);
    const isSmoothed = kind === "smooth" && line.length >= 20;
    const dots = kind === "dots" || line.length === 1 ? line : [];
    return svg(
      "g",
      { style },
      polygon,
      isSmoothed && svg("polyline", { class: "raw", points: formatPoints(line) }),
      svg("polyline", { points: formatPoints(isSmoothed ? computeMovingAverage(line) : line) }),
      dots.map(([x, value]) => svg("circle", { cx: scaleX(x), cy: scaleY(value), r: 2.5 })),
    );
  }

  const findNearestPoint = (points, x) =>
    points.reduce((best, point) => (Math.abs(point[axis] - x) < Math.abs(best[axis] - x) ? point : best));
  function findPointAtPointer({ clientX, currentTarget }) {
    const box = currentTarget.getBoundingClientRect();
    const x = ((((clientX - box.left) / box.width) * WIDTH - LEFT) / (WIDTH - LEFT - RIGHT)) * maxX;
    return findNearestPoint(curves.flatMap((curve) => curve.points), x);
  }
  const legend = h("div", { class: "legend" });
  const cursor = svg("line", { class: "cursor", y1: TOP, y2: HEIGHT - BOTTOM });
  function updateLegend(x) {
    ["x1", "x2"].forEach((attribute) => cursor.setAttribute(attribute, scaleX(x)));
    function renderEntry({ style, label, points, name }) {
      const point = findNearestPoint(points, x);
      const position = point[axis] !== x && ` at ${formatCount(point[axis])}`;
      return h("span", {}, h("i", { style }), `${label} `, h("b", {}, format(point[name])), position);
    }
    legend.replaceChildren(...curves.map(renderEntry), h("span", { class: "muted" }, `${axis} ${formatCount(x)}`));
  }
  updateLegend(lastX);
  const formatTick = (x) => x.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": title,
      onpointermove: (event) => updateLegend(findPointAtPointer(event)[axis]),
      onpointerleave: () => updateLegend(lastX),
      onclick: (event) => onSelect?.(findPointAtPointer(event).step),
      class: onSelect && "clickable",
    },
    yTicks.map((tick) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: scaleY(tick), y2: scaleY(tick) }),
      svg("text", { x: LEFT - 6, y: scaleY(tick) + 3, "text-anchor": "end" }, format(tick)),
    ]),
    computeTicks(0, maxX, 6, 1)
      .filter((x) => x <= maxX)
      .map((x) => svg("text", { x: scaleX(x), y: HEIGHT - 5, "text-anchor": "middle" }, formatTick(x))),
    curves.map(renderCurve),
    cursor,
  );
  return h("figure", {}, h("h2", {}, title), h("p", { class: "muted" }, hint), plot, legend);
}
