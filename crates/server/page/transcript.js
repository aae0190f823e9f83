// Draws a conversation's rounds, and keeps the last in view.
/** @import { Conversation, Reply, Round } from "./types.d.ts" */
import { preview } from "./attachments.js";
import { halved, path, versions } from "./conversation.js";
import { button, element, part, update, updateChildren } from "./dom.js";
import { markdown } from "./markdown.js";

const [pane, list] = [part("#pane"), part("#rounds")];
/** The Markdown that each element shows. It is read again only when it changes. @type {WeakMap<Element, string>} */
const shown = new WeakMap();

/** @param {Reply} reply @param {boolean} isWriting */
function facts({ model, placement, tokens, speed, end }, isWriting) {
  const state = { stopped: "stopped", length: "cut at the longest reply", unfinished: !isWriting && "not finished" };
  const all = [model, placement, tokens && `${tokens} tokens`, speed && `${speed.toFixed(1)} tokens a second`];
  return [...all, state[/** @type {keyof typeof state} */ (end ?? "unfinished")]].filter(Boolean).join(" · ");
}

/** @param {Reply} reply @param {boolean} canDrop @param {boolean} isLast */
function trouble({ text, end, problem, context }, canDrop, isLast) {
  const full = `The context${context ? ` of ${context.toLocaleString("en")} tokens` : ""} is full.`;
  if (end === "context" && text) return `${full} The reply is cut short.`;
  if (end === "context" && isLast) return canDrop ? full : `${full} Edit the message to shorten it, or shorten the system message.`;
  return text || isLast ? problem : "No answer came, so the model does not see this turn.";
}

/** @param {Conversation} conversation @param {Round[]} rounds Those that are shown. @param {number} at @param {boolean} isBusy */
function section(conversation, rounds, at, isBusy) {
  const [round, dropped] = [rounds[at], rounds.at(-1)?.dropped ?? 0];
  const { question, reply } = round;
  const [isLast, all] = [at === rounds.length - 1, versions(conversation, round)];
  const [isWriting, place] = [isBusy && isLast, all.indexOf(round)];
  const canDrop = isLast && reply.end === "context" && Boolean(halved(conversation, round));
  const off = (/** @type {boolean} */ isOff) => ({ "aria-disabled": isOff || isBusy });

  const asking = element(
    "article",
    { class: "question", "aria-label": "You" },
    element("ul", { class: "attachments" }, question.attachments.map((attachment) => element("li", {}, preview(attachment)))),
    element("p", { dir: "auto" }, question.text),
    element("div", { class: "actions" }, button("copyQuestion", "Copy"), button("edit", "Edit", off(false))),
  );
  const switching = element(
    "span",
    { class: "faint", hidden: all.length < 2 },
    button("earlier", "‹", { "aria-label": "Earlier version", "data-repeats": true, ...off(place === 0) }),
    `${place + 1} of ${all.length}`,
    button("later", "›", { "aria-label": "Later version", "data-repeats": true, ...off(place === all.length - 1) }),
  );
  const summary = element("summary", {}, isWriting && !reply.text ? "Thinking…" : "Thinking");
  const answering = element(
    "article",
    { class: "reply", "aria-label": "Reply", "aria-busy": isWriting },
    element("details", { class: "thinking faint", hidden: !reply.thinking }, summary, element("p", { dir: "auto" }, reply.thinking)),
    element("div", { class: "text", "data-apart": true }),
    element("p", { class: "warning" }, trouble(reply, canDrop, isLast)),
    button("drop", "Drop the oldest turns and answer again", { class: undefined, hidden: !canDrop }),
    element("p", { class: "facts faint" }, facts(reply, isWriting)),
    element("div", { class: "actions" }, button("copyReply", "Copy", { hidden: !reply.text }), button("regenerate", "Regenerate", off(false)), switching),
  );
  const boundary = element("p", { class: "boundary faint" }, at > 0 && at === dropped && "The model no longer sees the turns above.");
  return element("section", { class: at < dropped && "dropped", "data-round": conversation.rounds.indexOf(round) }, boundary, asking, answering);
}

/** @param {Element} section @param {Round} round */
function drawText(section, { reply: { text } }) {
  const place = section.querySelector(".text");
  if (!place || shown.get(place) === text) return;
  shown.set(place, text);
  updateChildren(place, markdown(text));
}

/** @param {Conversation} conversation @param {boolean} isBusy */
export function drawRounds(conversation, isBusy) {
  const rounds = path(conversation, conversation.last);
  updateChildren(list, rounds.map((_, at) => section(conversation, rounds, at, isBusy)));
  for (const [at, section] of [...list.children].entries()) drawText(section, rounds[at]);
}

/** Draws only the round that is being written. @param {Conversation} conversation */
export function drawLast(conversation) {
  const rounds = path(conversation, conversation.last);
  const [last, at] = [list.lastElementChild, rounds.length - 1];
  if (!last) return;
  update(last, section(conversation, rounds, at, true));
  drawText(last, rounds[at]);
}

export const clearRounds = () => list.replaceChildren();

// Only the reader's scrolling up ends the following. How far the end has run ahead does not matter.
let [follows, top] = [true, 0];

function noteScrolling() {
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 4;
  [follows, top] = [isAtEnd || (follows && pane.scrollTop >= top), pane.scrollTop];
  part("#to-end").hidden = follows;
}

export function goToEnd() {
  pane.scrollTop = pane.scrollHeight;
  noteScrolling();
}

const resizing = new ResizeObserver(() => (follows ? goToEnd() : noteScrolling()));
resizing.observe(pane);
resizing.observe(list);
pane.addEventListener("scroll", noteScrolling);
// A fold that opens should stay where it was clicked.
list.addEventListener("click", ({ target }) => {
  follows &&= !(target instanceof HTMLElement && target.tagName === "SUMMARY");
});
part("#to-end").addEventListener("click", () => {
  goToEnd();
  part("#message").focus();
});
