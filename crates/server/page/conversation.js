// A conversation is a tree of rounds, so that editing and regenerating lose nothing. One path through it is shown.
/** @import { Conversation, Message, Question, Request, Round } from "./types.d.ts" */
import { dataUrl } from "./attachments.js";

const LONGEST_TITLE = 80;

/** `crypto.randomUUID` is missing on a page that comes by plain HTTP from another machine. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** @param {Record<string, string>} settings @returns {Conversation} */
export function blank(settings) {
  const draft = { text: "", attachments: [] };
  return { id: newId(), revision: 0, name: "", updated: Date.now(), settings, draft, rounds: [], last: -1 };
}

export const hasContent = (/** @type {Question} */ { text, attachments }) => text.trim() !== "" || attachments.length > 0;

export const isEmpty = (/** @type {Conversation} */ { rounds, draft }) => rounds.length === 0 && !hasContent(draft);

/** @param {Conversation} conversation */
export function title({ name, rounds, draft }) {
  const { text, attachments } = rounds[0]?.question ?? draft;
  const start = [...text.trim().slice(0, 2 * LONGEST_TITLE).replace(/\s+/g, " ")].slice(0, LONGEST_TITLE).join("");
  return name.trim() || start || attachments[0]?.name || "New chat";
}

/** The rounds from the first to the one at `last`. @param {Conversation} conversation @param {number} last */
export function path({ rounds }, last) {
  const found = [];
  for (let round = rounds[last]; round; round = rounds[round.parent]) found.push(round);
  return found.reverse();
}

/** The rounds that stand in the same place as `round`, the oldest first. @param {Conversation} conversation @param {Round} round */
export const versions = ({ rounds }, round) => rounds.filter(({ parent }) => parent === round.parent);

/** Shows `round`, and the newest of all that followed it. @param {Conversation} conversation @param {Round} round */
export function turnTo(conversation, round) {
  const below = new Set([conversation.rounds.indexOf(round)]);
  for (const [at, { parent }] of conversation.rounds.entries()) if (below.has(parent)) below.add(at);
  conversation.last = [...below].pop() ?? -1;
}

/** The rounds up to `last` that a model is shown. One with no answer would put two questions in a row. @param {Conversation} conversation @param {number} last @param {number} dropped */
const seen = (conversation, last, dropped) => path(conversation, last).slice(dropped).filter(({ reply }) => reply.text);

/** What `dropped` must be to drop the older half of what `round` saw. Nothing if it saw none. @param {Conversation} conversation @param {Round} round */
export function halved(conversation, { parent, dropped }) {
  const rounds = seen(conversation, parent, dropped);
  const lastToGo = rounds[Math.ceil(rounds.length / 2) - 1];
  return lastToGo && path(conversation, parent).indexOf(lastToGo) + 1;
}

/** Its text, after its text files. @param {Question} question */
export function worded({ text, attachments }) {
  const files = attachments.map(({ name, text }) => {
    if (text === undefined) return "";
    // Longer than any run in the file, which therefore cannot close it.
    const fence = "`".repeat((text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2) + 1);
    return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}\n\n`;
  });
  return files.join("") + text;
}

/** @param {Question} question @returns {Promise<Message>} */
async function asked(question) {
  const urls = await Promise.all(question.attachments.flatMap(({ image }) => (image ? [dataUrl(image)] : [])));
  const [text, images] = [worded(question), urls.map((url) => ({ type: "image_url", image_url: { url } }))];
  return { role: "user", content: images.length > 0 ? [...images, { type: "text", text }] : text };
}

/** @param {Conversation} conversation @param {Round[]} rounds @returns {Promise<Message[]>} */
export async function messages({ settings: { system } }, rounds) {
  const turns = rounds.flatMap(({ question, reply }) => [asked(question), ...(reply.text ? [{ role: "assistant", content: reply.text }] : [])]);
  return [...(system?.trim() ? [{ role: "system", content: system }] : []), ...(await Promise.all(turns))];
}

/** For a round that has no answer yet. @param {Conversation} conversation @param {Round} round @returns {Promise<Request>} */
export async function request(conversation, round) {
  const { system: _, think, ...numbers } = conversation.settings;
  return {
    messages: await messages(conversation, [...seen(conversation, round.parent, round.dropped), round]),
    sampling: Object.fromEntries(Object.entries(numbers).flatMap(([name, value]) => (value ? [[name, Number(value)]] : []))),
    think: /** @type {Request["think"]} */ (think || undefined),
  };
}
