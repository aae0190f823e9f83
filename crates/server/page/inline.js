// Markdown within a line: code, emphasis and links. HTML, entities and LaTeX stay as they were written.
import { element } from "./dom.js";

/** More marks than this that are open at once are text, which bounds the work and the depth. */
const MOST_OPEN = 16;

/** No alternative looks further than the next mark of its kind, or than a fixed length. */
const TOKEN = new RegExp(
  [
    /(?<!`)(?<ticks>`+)(?!`)(?<code>[\s\S]*?[^`])\k<ticks>(?!`)/,
    /(?<math>\\\((?:(?!\\\()[\s\S]){1,2000}?\\\)|\\\[\s(?:(?!\\\[)[\s\S]){1,2000}?\\\]|\$\$[^$]{1,2000}\$\$)/,
    /\\(?<escaped>[!-/:-@[-`{-~\n])/,
    /(?<image>!?)\[(?<label>(?:[^[\]]|\[[^[\]]*\]){0,1000})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){0,2000})(?: "[^"\n]{0,200}")?\)/,
    /<(?<enclosed>(?:https?:\/\/|mailto:)[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`]|\([^\s<>()]*\)){1,2000}(?<![.,:;!?"'*_~\]]))/,
    /(?<marks>\*+|_+|~+)/,
  ]
    .map((alternative) => alternative.source)
    .join("|"),
  "g",
);

/** @param {string} address @param {(Node | string)[]} label */
const link = (address, label) => element("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, label);

/** 0 for a space or an end, 1 for punctuation, 2 for the rest. @param {string} character */
const weight = (character = " ") => (/\s/.test(character) ? 0 : /[\p{P}\p{S}]/u.test(character) ? 1 : 2);

/**
 * Adds a run of `marks` to `nodes`. It closes what it can of the runs that are `open`, and may then open one itself.
 * @param {(Node | string)[]} nodes @param {number[]} open Places in `nodes`.
 * @param {string} marks @param {number} before @param {number} after The weights of its neighbours.
 */
function emphasize(nodes, open, marks, before, after) {
  const isInWord = marks[0] === "_" && before === 2 && after === 2;
  const isMark = !isInWord && (marks[0] !== "~" || marks.length === 2);
  // Chinese and Japanese put no space between a closing mark and the next word, so `**` closes after punctuation too.
  const closes = isMark && before > 0 && (before >= after || marks === "**");
  const opens = isMark && after > 0 && after >= before;
  let left = marks;
  while (closes && left) {
    const matches = (/** @type {number} */ at) => (opens ? nodes[at] === left : String(nodes[at])[0] === left[0]);
    const found = open.findLastIndex(matches);
    const at = open[found];
    if (at === undefined) break;
    const taken = Math.min(2, left.length, String(nodes[at]).length);
    const tag = left[0] === "~" ? "del" : taken === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(at + 1)));
    [nodes[at], left] = [String(nodes[at]).slice(taken), left.slice(taken)];
    open.length = nodes[at] ? found + 1 : found;
  }
  if (opens && left && left.length <= 3 && open.length < MOST_OPEN) open.push(nodes.length);
  nodes.push(left);
}

/** A link's label holds no further links. @param {string} text @param {boolean} isLabel @returns {(Node | string)[]} */
export function inline(text, isLabel = false) {
  /** @type {(Node | string)[]} */
  const nodes = [];
  /** @type {number[]} */
  const open = [];
  let done = 0;
  for (const { 0: whole, index, groups = {} } of text.matchAll(TOKEN)) {
    const { code, math, escaped, image, label = "", target = "", enclosed, bare, marks } = groups;
    const address = enclosed ?? bare;
    nodes.push(text.slice(done, index));
    done = index + whole.length;
    if (code) nodes.push(element("code", {}, code.replaceAll("\n", " ").replace(/^ (.+) $/, "$1")));
    else if (math) nodes.push(element("code", {}, math));
    else if (escaped) nodes.push(escaped);
    else if (marks) emphasize(nodes, open, marks, weight(text[index - 1]), weight(text[done]));
    else if (isLabel) nodes.push(whole);
    else if (address) nodes.push(link(address, [address]));
    else if (!/^(https?:\/\/|mailto:)/i.test(target)) nodes.push(whole);
    // An image is only linked to, since its address could carry the conversation to another site.
    else nodes.push(link(target, image ? [`Image: ${label || target}`] : inline(label || target, true)));
  }
  return [...nodes, text.slice(done)];
}
