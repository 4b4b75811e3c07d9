// A group's episodes side by side, as messages or as tokens.

import {
  containsPhrase, formatCount, formatPercent, formatScore, formatSigned, getSignClass, h, markPhrase,
} from "./dom.js";
import { renderPager } from "./lists.js";
import { fetchJson, makeLink, makeUnfilteredLink, renderTab } from "./state.js";

const MAX_VISIBLE_LENGTH = 1500;
const MAX_OPEN_BRANCHES = 4;
const REPLY_LABEL = "The agent's answer";

const renderBadge = (label, className) => h("span", { class: `badge ${className}` }, label);
const renderDetails = (label, open, ...content) => h("details", { open }, h("summary", {}, label), content);
function renderText(text, phrase) {
  const visibleLength = containsPhrase(text, phrase) ? text.length : MAX_VISIBLE_LENGTH;
  const rest = text.slice(visibleLength);
  const details = rest && renderDetails(`${formatCount(rest.length)} more characters`, false, h("pre", {}, rest));
  return [h("pre", {}, markPhrase(text.slice(0, visibleLength), phrase)), details];
}

function renderTurnBadges({ score, valid, advantage }) {
  return [
    valid === false && renderBadge("invalid", "negative"),
    score != null && renderBadge(`score ${formatScore(score)}`, getSignClass(score)),
    advantage != null &&
      renderBadge(advantage ? `advantage ${formatSigned(advantage)}` : "no advantage", getSignClass(advantage)),
  ];
}

function renderTerms(terms) {
  const badges = terms.map(([name, value]) => renderBadge(`${name} ${formatScore(value)}`, getSignClass(value)));
  return terms.length > 0 && h("p", { class: "terms" }, "Unweighted terms", badges);
}

function getMessageLabel({ turn, role, name }, isAfterCompletion) {
  if (turn) return `Completion ${turn}`;
  if (role === "tool") return `Result of ${name ?? "a tool"}`;
  if (role === "assistant") return "assistant (not sampled)";
  return isAfterCompletion && role === "user" ? "Feedback" : role;
}

function renderMessage(message, isAfterCompletion, { search, scope = "completions" }) {
  const { role, text, turn, reasoning_content: reasoning } = message;
  const messageScope = turn || role === REPLY_LABEL ? "completions" : role === "tool" ? "tools" : "prompts";
  const phrase = scope === messageScope || scope === "anywhere" ? search : null;
  const callPhrase = scope === "tools" ? search : phrase;
  if (role === "system") {
    return h("div", { class: "message" }, renderDetails(role, containsPhrase(text, phrase), renderText(text, phrase)));
  }
  function renderCall([name, argumentText]) {
    const heading = h("b", {}, markPhrase(name || "unparsed", callPhrase), "()");
    return h("div", { class: "call" }, heading, renderText(argumentText, callPhrase));
  }
  function renderReasoning() {
    const isOpen = reasoning.length < 400 || containsPhrase(reasoning, phrase);
    return renderDetails("Reasoning", isOpen, h("pre", { class: "muted" }, markPhrase(reasoning, phrase)));
  }
  return h(
    "div",
    { class: turn ? "message completion" : "message" },
    h("h3", {}, h("span", {}, getMessageLabel(message, isAfterCompletion)), renderTurnBadges(message)),
    reasoning && renderReasoning(),
    text && renderText(text, phrase),
    message.calls.map(renderCall),
  );
}

function renderToken([text, logprob]) {
  const probability = Math.exp(logprob);
  const title = `${JSON.stringify(text)}: probability ${formatPercent(probability)}, log ${logprob.toFixed(3)}`;
  const style = { "--improbability": 1 - probability };
  return h("span", { class: "token", title, style }, text.replaceAll("\n", "↵\n") || "·");
}

// Segments of context tokens alternate with one segment of sampled tokens for each completion.
function renderTokens({ pieces, messages }) {
  const segments = [];
  for (const piece of pieces) {
    if ((piece[1] == null) !== (segments.at(-1)?.[0][1] == null) || !segments.length) segments.push([]);
    segments.at(-1).push(piece);
  }
  const completions = messages.filter((message) => message.turn);
  return segments.map((segment, index) => {
    if (segment[0][1] == null) {
      const context = h("pre", { class: "muted" }, segment.map((piece) => piece[0]).join(""));
      const label = `${formatCount(segment.length)} tokens of context`;
      return h("div", { class: "message" }, renderDetails(label, index > 0 && segment.length < 200, context));
    }
    const completion = completions.shift() ?? {};
    const heading = h("h3", {}, h("span", {}, `Completion ${completion.turn}`), renderTurnBadges(completion));
    const tokens = h("pre", { class: getSignClass(completion.advantage) }, segment.map(renderToken));
    return h("div", { class: "message completion" }, heading, tokens);
  });
}

export function findSharedPrompt(rows) {
  const isShared = (message, index) =>
    !message.turn && rows.every((row) => JSON.stringify(row.messages[index]) === JSON.stringify(message));
  const end = rows[0].messages.findIndex((message, index) => !isShared(message, index));
  return rows[0].messages.slice(0, end < 0 ? undefined : end);
}

export const renderSharedPrompt = (messages, state) =>
  messages.length > 0 &&
  h("article", { class: "shared-prompt" }, messages.map((message) => renderMessage(message, false, state)));

function describeFork({ parent, shared_count: messageCount, shared_token_count: tokenCount }) {
  if (parent == null) return "a separate conversation";
  const [count, unit] = tokenCount == null ? [messageCount, "message"] : [tokenCount, "token"];
  return `forks from branch ${parent} after ${formatCount(count)} ${unit}${count === 1 ? "" : "s"}`;
}

// Render each branch of `row`, without the first `sharedLength` messages of branch 0.
function renderBranches(row, sharedLength, state) {
  const branches = [{ ...row, shared_count: 0 }, ...row.branches].map((branch, index) => ({ ...branch, index }));
  const forks = Map.groupBy(branches, (branch) => `${branch.parent}/${branch.shared_count}`);
  function renderMessages({ messages, index: branchIndex, shared_count: sharedCount }) {
    const firstCompletion = row.reply == null ? messages.findIndex((message) => message.turn) : -1;
    const renderFork = (child) => h("p", { class: "fork" }, `↳ Branch ${child.index} forks here`);
    return messages.map((message, index) => [
      (branchIndex > 0 || index >= sharedLength) &&
        renderMessage(message, firstCompletion >= 0 && index > firstCompletion, state),
      forks.get(`${branchIndex}/${sharedCount + index + 1}`)?.map(renderFork),
    ]);
  }
  return branches.map((branch) => {
    const content = branch.pieces ? renderTokens(branch) : renderMessages(branch);
    if (branches.length === 1) return content;
    const label = `Branch ${branch.index}: ${branch.index ? describeFork(branch) : "the main conversation"}`;
    const details = renderDetails(label, branch.index < MAX_OPEN_BRANCHES, content);
    details.open ||= details.querySelector("mark") !== null;
    return h("div", { class: "branch" }, details);
  });
}

export function renderEpisode(row, sharedLength, state) {
  return h(
    "article",
    { class: row.file === state.file && row.line === +state.line ? "selected" : null },
    h(
      "h2",
      {},
      h("span", {}, row.session_id ?? `line ${row.line}`),
      row.stop_reason !== "done" && renderBadge(row.stop_reason, "negative"),
      row.correct != null && renderBadge(...(row.correct ? ["correct", "positive"] : ["incorrect", "negative"])),
      row.reward != null && renderBadge(`reward ${formatScore(row.reward)}`, getSignClass(row.reward)),
    ),
    renderTerms(Object.entries(row.reward_terms ?? {})),
    renderBranches(row, sharedLength, state),
    row.reply && renderMessage({ role: REPLY_LABEL, text: row.reply, calls: [] }, false, state),
    row.error && h("p", { class: "muted" }, typeof row.error === "string" ? row.error : JSON.stringify(row.error)),
  );
}

export async function renderGroup(_, state) {
  const page = await fetchJson("group", state);
  const { task, step, label, domain, group_id: groupId } = page.rows[0];
  const sharedPrompt = findSharedPrompt(page.rows);
  const renderModeLink = (label, tokens) =>
    renderTab(label, !tokens === !state.tokens, () => makeLink({ tokens, group_offset: state.group_offset }));
  const probabilityLegend = [1, 0.5, 0.1].map((value) => renderToken([` ${formatPercent(value)} `, Math.log(value)]));
  const advantageLegend = ["positive", "negative", "zero"].map((sign) =>
    h("span", { class: sign }, renderToken([sign, 0]), " "),
  );
  return h(
    "div",
    { "data-task": task, "data-group-id": groupId },
    h(
      "div",
      { class: "title" },
      h("h2", {}, h("a", { href: makeUnfilteredLink({ view: "episodes", task }) }, task)),
      h("span", { class: "muted" }, [step && `step ${step}`, label, domain].filter(Boolean).join(" · ")),
      renderPager(page, page.offset, "episodes", "group_offset"),
      page.has_tokens && h("nav", {}, renderModeLink("Messages", null), renderModeLink("Tokens", 1)),
      state.tokens && h("span", { class: "muted" }, "Probability when sampled: ", probabilityLegend),
      state.tokens && step && h("span", { class: "muted" }, "Advantage: ", advantageLegend),
    ),
    renderSharedPrompt(sharedPrompt, state),
    h("div", { class: "episodes" }, page.rows.map((row) => renderEpisode(row, sharedPrompt.length, state))),
  );
}
