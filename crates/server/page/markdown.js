// The blocks of Markdown, as models write it: CommonMark with GitHub's tables, and a little more lenient about lists.
// Any start of a text is a text too, so a reply can be shown while it is written.
import { button, element } from "./dom.js";
import { highlighted } from "./highlight.js";
import { inline } from "./inline.js";

/** Quotes and lists that are nested more deeply are text. */
const DEEPEST = 12;

const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?=\s|$)/;
const UNDERLINE = /^ {0,3}(?:(=+)|-{3,})\s*$/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-+*]|(\d{1,9})[.)])(?: {1,4}(?! )|[ \t]|$)/;

/** Gives the block that starts at line `at`, if it is of its kind, and the line after it. @typedef {(lines: string[], at: number, depth: number) => [HTMLElement, number] | undefined} Reader */

const isBlank = (/** @type {string} */ line) => !/\S/.test(line);

/** @param {string} line */
const indent = (line) => line.slice(0, line.search(/[^ \t]|$/)).replaceAll("\t", "    ").length;

/** `line` with up to so many `columns` less before it. Tabs beyond those stay, as code may need them. @param {string} line @param {number} columns */
function dedented(line, columns) {
  let at = 0;
  for (let gone = 0; gone < columns && /[ \t]/.test(line.charAt(at)); at++) gone += line[at] === "\t" ? 4 : 1;
  return line.slice(at);
}

/** The first line from `at` on for which `holds` does not. @param {string[]} lines @param {number} at @param {(line: string, at: number) => unknown} holds */
function past(lines, at, holds) {
  let end = at;
  while (end < lines.length && holds(lines[end], end)) end++;
  return end;
}

/** @param {string} line */
const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

/** @param {string[]} lines @param {number} at */
function startsTable(lines, at) {
  const rules = lines[at].includes("|") && lines[at + 1]?.includes("|") ? cells(lines[at + 1]) : [];
  return rules.length > 0 && rules.every((rule) => /^:?-+:?$/.test(rule)) && rules.length === cells(lines[at]).length;
}

/** Whether a line goes on with the paragraph before it. @param {string} line */
function continues(line) {
  const item = ITEM.exec(line);
  const startsList = item && (item[2] ?? "1") === "1" && !isBlank(line.slice(item[0].length));
  return !isBlank(line) && !startsList && ![FENCE, HEADING, RULE, QUOTE].some((start) => start.test(line));
}

/** @param {string} language @param {string[]} lines */
function code(language, lines) {
  const caption = element("figcaption", { class: "faint" }, element("span", {}, language), button("copyCode", "Copy code"));
  return element("figure", {}, caption, element("pre", {}, element("code", {}, highlighted(lines.join("\n"), language))));
}

/** @type {Reader} */
function fenced(lines, at) {
  const [, margin = "", fence, language = ""] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (/** @type {string} */ line) => indent(line) < 4 && line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = past(lines, at + 1, (line) => !closes(line));
  return [code(language, lines.slice(at + 1, end).map((line) => dedented(line, margin.length))), end + 1];
}

/** @type {Reader} */
function indented(lines, at) {
  if (indent(lines[at]) < 4) return;
  let end = past(lines, at, (line) => isBlank(line) || indent(line) >= 4);
  while (isBlank(lines[end - 1])) end--;
  return [code("", lines.slice(at, end).map((line) => dedented(line, 4))), end];
}

/** @param {number} level @param {string} text */
const title = (level, text) => element(/** @type {"h1"} */ (`h${level}`), {}, inline(text.trim()));

/** @type {Reader} */
function heading(lines, at) {
  const [start, marks] = HEADING.exec(lines[at]) ?? [];
  return start ? [title(marks.length, lines[at].slice(start.length).trimEnd().replace(/ #+$/, "")), at + 1] : undefined;
}

/** @type {Reader} */
const rule = (lines, at) => (RULE.test(lines[at]) ? [element("hr"), at + 1] : undefined);

/** @type {Reader} */
function quote(lines, at, depth) {
  if (depth >= DEEPEST || !QUOTE.test(lines[at])) return;
  const end = past(lines, at, (line, at) => QUOTE.test(line) || (continues(line) && /[^\s>]/.test(lines[at - 1])));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

/** @type {Reader} */
function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (depth >= DEEPEST || !first) return;
  const made = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
  let end = at;
  for (let item = /** @type {RegExpExecArray | null} */ (first); item && !item[2] === !first[2]; ) {
    const [marker, margin] = item;
    // Models often nest by two spaces under a number, where CommonMark wants three.
    const belongs = (/** @type {string} */ line, /** @type {number} */ at) =>
      isBlank(line) || indent(line) >= margin.length + 2 || (continues(line) && !ITEM.test(line) && !isBlank(lines[at - 1]));
    const start = end;
    end = past(lines, start + 1, belongs);
    const opening = lines[start].slice(marker.length).replace(/^\[ \] /, "☐ ").replace(/^\[x\] /i, "☑ ");
    const rest = lines.slice(start + 1, end).map((line) => dedented(line, marker.length));
    made.append(element("li", {}, blocks([opening, ...rest], depth + 1)));
    item = RULE.test(lines[end] ?? "") ? null : ITEM.exec(lines[end] ?? "");
  }
  return [made, end];
}

/** @type {Reader} */
function table(lines, at) {
  if (!startsTable(lines, at)) return;
  const aligned = cells(lines[at + 1]).map((rule) => rule.endsWith(":") && (rule.startsWith(":") ? "center" : "right"));
  // `<br>` is the only way to break a line in a cell.
  const text = (/** @type {string} */ cell) => inline(cell.replaceAll("\\|", "|").replace(/(?<!`)<br ?\/?>/g, "\n"));
  const row = (/** @type {"th" | "td"} */ tag, /** @type {string} */ line) =>
    element("tr", {}, cells(line).map((cell, column) => element(tag, { class: aligned[column] }, text(cell))));
  const end = past(lines, at + 2, continues);
  const body = element("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  return [element("div", { class: "table" }, element("table", {}, element("thead", {}, row("th", lines[at])), body)), end];
}

/** @type {Reader} */
function paragraph(lines, at) {
  const end = past(lines, at + 1, (line, at) => continues(line) && !UNDERLINE.test(line) && !startsTable(lines, at));
  const text = lines.slice(at, end).map((line) => line.trim()).join("\n");
  const underline = UNDERLINE.exec(lines[end] ?? "");
  return underline ? [title(underline[1] ? 1 : 2, text), end + 1] : [element("p", {}, inline(text)), end];
}

/** @param {string[]} lines @param {number} depth @returns {HTMLElement[]} */
function blocks(lines, depth) {
  const nodes = [];
  for (let at = past(lines, 0, isBlank); at < lines.length; at = past(lines, at, isBlank)) {
    for (const read of [indented, fenced, heading, rule, quote, list, table, paragraph]) {
      const found = read(lines, at, depth);
      if (!found) continue;
      nodes.push(found[0]);
      at = found[1];
      break;
    }
  }
  return nodes;
}

/** @param {string} text */
export function markdown(text) {
  const made = blocks(text.split(/\r?\n/), 0);
  // This comes last, since a browser would look for the direction again with each child that is added.
  for (const block of made) block.dir = block.tagName === "FIGURE" ? "ltr" : "auto";
  return made;
}
