// The view state is in the URL fragment, so that links, reloading and the back button work.

import { h } from "./dom.js";

export const getState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const encodeQuery = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== "" && value != null));

export const makeLink = (changes, base = getState()) =>
  `#${encodeQuery({ ...base, offset: null, group_offset: null, ...changes })}`;
export const makeUnfilteredLink = (changes) => makeLink(changes, { run: getState().run, source: getState().source });
export const navigateTo = (link) => (location.hash = link);

// A click first applies a filter that is being typed, so `getHref` is evaluated again on the click.
export const renderLink = (getHref, attributes, ...children) =>
  h("a", { href: getHref(), onclick: (event) => (event.currentTarget.href = getHref()), ...attributes }, children);
export const renderTab = (label, isCurrent, getHref) =>
  renderLink(getHref, { "aria-current": isCurrent && "page" }, label);

export async function fetchJson(path, fields) {
  const response = await fetch(`api/${path}?${encodeQuery(fields)}`).catch(() => {
    throw new Error("The viewer's server is unreachable. Run rollout view again.");
  });
  if (response.status >= 500) throw new Error(`The server failed with status ${response.status}. See its log.`);
  const body = await response.json();
  if (response.ok) return body;
  throw new Error(body.detail.map?.((error) => `${error.loc.at(-1)}: ${error.msg}`).join("; ") ?? body.detail);
}
