// The chat page, for any source of replies. The focus moves only in answer to a key or a click.
/** @import { Conversation, Round, Source } from "./types.d.ts" */
import { drawComposer, pending, startComposer } from "./composer.js";
import { blank, halved, hasContent, isEmpty, request, title, turnTo, versions } from "./conversation.js";
import { onAction, part } from "./dom.js";
import { complain, said } from "./problems.js";
import { copy } from "./sharing.js";
import { drawList, startSidebar } from "./sidebar.js";
import { conversations, follow, preference, save } from "./store.js";
import { clearRounds, drawLast, drawRounds, goToEnd } from "./transcript.js";

/** A fast device writes tokens far more often than a page can be laid out. */
const DRAW_MILLISECONDS = 40;
const SAVE_MILLISECONDS = 500;

/** @type {Source} */
let source;
/** @type {Conversation} */
let current;
/** What stops each reply that is under way. One goes on while another conversation is shown. @type {Map<Conversation, AbortController>} */
const replying = new Map();

function fresh() {
  const conversation = blank(preference("settings") ?? {});
  conversations.add(conversation);
  return conversation;
}

const named = () => [...conversations].find(({ id }) => `#${id}` === location.hash) ?? fresh();

function draw() {
  if (!conversations.has(current)) return show(fresh());
  if (location.hash !== `#${current.id}`) history.replaceState(null, "", `#${current.id}`);
  document.title = isEmpty(current) ? "Surefoot" : `${title(current)} · Surefoot`;
  drawList(current);
  drawRounds(current, replying.has(current));
  drawComposer(current, replying.has(current));
}

/** @param {Conversation} conversation @returns {void} */
function show(conversation) {
  current = conversation;
  const model = current.rounds[current.last]?.reply.model;
  if (model) source.prefer(model);
  clearRounds();
  draw();
  goToEnd();
}

/** Shows it because the user has asked. @param {Conversation} conversation */
function open(conversation) {
  complain("");
  show(conversation);
  part("#side").togglePopover(false);
  part("#message").focus();
}

/** Has the source write the reply of `round`, and draws and saves it on the way. @param {Conversation} conversation @param {Round} round */
async function write(conversation, round) {
  const [{ reply }, stopper] = [round, new AbortController()];
  replying.set(conversation, stopper);
  let [drawn, saved, nextDraw] = [0, 0, 0];
  const written = () => reply.text.length + reply.thinking.length;
  const drawing = setInterval(() => {
    const start = performance.now();
    if (conversation !== current || drawn === written() || start < nextDraw) return;
    drawn = written();
    drawLast(conversation);
    // A very long reply is drawn less often, which leaves time for clicks.
    nextDraw = start + 5 * (performance.now() - start);
  }, DRAW_MILLISECONDS);
  const saving = setInterval(() => {
    if (saved !== written()) save(conversation);
    saved = written();
  }, SAVE_MILLISECONDS);
  save(conversation);
  draw();
  try {
    await source.write(await request(conversation, round), reply, stopper.signal);
  } catch (error) {
    Object.assign(reply, stopper.signal.aborted ? { end: "stopped" } : { end: "failed", problem: said(error) });
  }
  clearInterval(drawing);
  clearInterval(saving);
  replying.delete(conversation);
  save(conversation);
  draw();
}

/** The model that will reply, unless no reply can start now. */
function ready() {
  if (replying.has(current)) return undefined;
  try {
    complain("");
    return source.model();
  } catch (error) {
    return void complain(error);
  }
}

/**
 * Starts a round. It takes the place of the last one if that has the same question and nothing came of it.
 * @param {Pick<Round, "parent" | "dropped" | "question">} start @param {string} model
 */
async function ask({ parent, dropped, question }, model) {
  const [conversation, { rounds }] = [current, current];
  const last = rounds.at(-1);
  if (last?.question === question && !last.reply.text && !last.reply.thinking) rounds.pop();
  /** @type {Round} */
  const round = { parent, dropped, question, reply: { text: "", thinking: "", model } };
  conversation.last = rounds.push(round) - 1;
  conversation.updated = Date.now();
  const writing = write(conversation, round);
  goToEnd();
  await writing;
  return round;
}

function send() {
  const { text, attachments } = pending(current);
  const model = hasContent({ text, attachments }) && ready();
  if (!model) return;
  const edited = current.edit && current.rounds[current.edit.round];
  const place = edited ?? { parent: current.last, dropped: current.rounds[current.last]?.dropped ?? 0 };
  if (current.edit) current.edit = undefined;
  else current.draft = { text: "", attachments: [] };
  ask({ ...place, question: { text, attachments } }, model);
}

/** Drops older turns until the question fits, or none is left. @param {Round} round */
async function makeRoom(round) {
  const [conversation, dropped, model] = [current, halved(current, round), ready()];
  if (!dropped || !model) return;
  const next = await ask({ ...round, dropped }, model);
  if (conversation === current && next.reply.end === "context" && !next.reply.used) await makeRoom(next);
}

/** @param {Round} round @param {number} step */
function turn(round, step) {
  const all = versions(current, round);
  turnTo(current, all[all.indexOf(round) + step]);
  save(current);
  draw();
}

function startActions() {
  const index = (/** @type {HTMLElement} */ pressed) => Number(pressed.closest("section")?.dataset.round);
  const of = (/** @type {HTMLElement} */ pressed) => current.rounds[index(pressed)];
  onAction(part("#rounds"), {
    copyQuestion: (pressed) => copy(of(pressed).question.text, pressed),
    copyReply: (pressed) => copy(of(pressed).reply.text, pressed),
    copyCode: (pressed) => copy(pressed.closest("figure")?.querySelector("code")?.textContent ?? "", pressed),
    earlier: (pressed) => turn(of(pressed), -1),
    later: (pressed) => turn(of(pressed), 1),
    edit(pressed) {
      const { text, attachments } = of(pressed).question;
      if (current.edit) complain("Send or cancel the edit that you have begun.");
      current.edit ??= { text, attachments: [...attachments], round: index(pressed) };
      save(current);
      draw();
      part("#message").focus();
    },
    regenerate(pressed) {
      const model = ready();
      if (model) ask(of(pressed), model);
      part("#message").focus();
    },
    drop(pressed) {
      makeRoom(of(pressed));
      part("#message").focus();
    },
  });
}

/** @param {Source} given */
export async function start(given) {
  source = given;
  const stop = (/** @type {Conversation} */ conversation) => replying.get(conversation)?.abort();
  // The second click of a double click would press whatever the first has put in that place.
  const once = (/** @type {MouseEvent} */ event) => {
    if (event.detail < 2 || !(event.target instanceof HTMLButtonElement) || event.target.dataset.repeats) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", once, { capture: true });

  await follow(draw, (conversation) => replying.has(conversation));
  current = named();
  startComposer({ current: () => current, draw, drawList: () => drawList(current), send, takesImages: source.takesImages });
  startSidebar({ draw, open, stop });
  startActions();
  part("#new").addEventListener("click", () => {
    if (!isEmpty(current)) history.pushState(null, "");
    open(isEmpty(current) ? current : fresh());
  });
  part("#stop").addEventListener("click", () => stop(current));
  part("#compose").addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop(current));
  // Back and Forward end here too, and so does a link to the conversation that is shown already.
  addEventListener("popstate", () => open(named()));
  show(current);
  if (document.activeElement === document.body) part("#message").focus();
}
