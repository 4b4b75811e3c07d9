// Element constructors and number formatters.
// A string always becomes a text node, so model output is never parsed as HTML.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) element.append(child);
  }
  return element;
}

// `h` and `svg` are hyperscript constructors.
export const h = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const findElement = (selector) => document.querySelector(selector);

// `options` are [value, label] pairs. Unchanged options are not replaced, since that would close an open menu.
export function updateSelect(select, options, value) {
  if (!options.some((option) => option[0] === value)) options = [...options, [value, value]];
  if (select.dataset.options !== JSON.stringify(options)) {
    select.dataset.options = JSON.stringify(options);
    select.replaceChildren(...options.map(([value, label]) => h("option", { value }, label)));
  }
  select.value = value;
}

export const containsPhrase = (text, phrase) => Boolean(phrase) && text.toLowerCase().includes(phrase.toLowerCase());
export const markPhrase = (text, phrase) =>
  phrase
    ? text.split(new RegExp(`(${RegExp.escape(phrase)})`, "iu")).map((part, i) => (i % 2 ? h("mark", {}, part) : part))
    : text;

// Two decimals, or more for a value near an integer, so that 0.004 and 0.996 are distinct from 0 and 1.
function formatDecimal(value, signDisplay) {
  const distance = Math.abs(value - Math.round(value));
  const maximumFractionDigits = distance > 1e-11 && distance < 0.1 ? 1 - Math.floor(Math.log10(distance)) : 2;
  return value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits, signDisplay });
}

const makeFormatter = (format) => (value) => (value == null ? "–" : format(value));
export const formatCount = makeFormatter((value) => Math.round(value).toLocaleString("en"));
export const formatScore = makeFormatter((value) => formatDecimal(value, "negative"));
export const formatTenths = makeFormatter((value) => String(+value.toFixed(1)));
export const formatSigned = makeFormatter((value) => formatDecimal(value, "exceptZero"));
export const formatPercent = makeFormatter((value) => `${Math.round(100 * value)}%`);
export const formatCompact = makeFormatter((value) => {
  const notation = value && Math.abs(value) < 0.001 ? "scientific" : "standard";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: 3 }).toLowerCase();
});
export const formatSource = (name) => `step ${formatCount(+name.replace("step-", ""))}`;

export const getSignClass = (value) => (value > 0 ? "positive" : value < 0 ? "negative" : "");
