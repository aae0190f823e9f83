// Keeps conversations in the browser's IndexedDB, and the tabs of one site in step.
/** @import { Conversation } from "./types.d.ts" */
import { isEmpty, newId, title } from "./conversation.js";
import { say } from "./dom.js";
import { said } from "./problems.js";

const [DATABASE, TABLE] = ["surefoot-chat", "conversations"];
/** Of the format. A later one must convert the table in `upgradeneeded`. */
const VERSION = 1;

/** All that this tab knows. One that is taken out of it is deleted by its next `save`. @type {Set<Conversation>} */
export const conversations = new Set();
/** Those whose latest change is not written, with whether a write is still to start. @type {Map<Conversation, boolean>} */
const unsaved = new Map();
const tabs = new BroadcastChannel(DATABASE);
let [writes, onChange] = [Promise.resolve(), () => {}];

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const database = (async () => {
  const opening = indexedDB.open(DATABASE, VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore(TABLE, { keyPath: "id" });
  const opened = await result(opening);
  opened.onversionchange = () => opened.close();
  return opened;
})();
// Each use reports it.
database.catch(() => {});

const table = async (/** @type {IDBTransactionMode} */ mode) => (await database).transaction(TABLE, mode).objectStore(TABLE);

/** @param {unknown} error */
function warn(error) {
  const name = error instanceof DOMException && error.name;
  const why = name === "VersionError" ? "A later Surefoot has stored them." : name === "QuotaExceededError" ? "The browser's storage is full." : said(error);
  say("#unsaved", `Conversations are not being saved, so export any that you need. ${why}`);
}

/** @param {Conversation} conversation */
async function write(conversation) {
  unsaved.set(conversation, false);
  const rows = await table("readwrite");
  const stored = await result(rows.get(conversation.id));
  const { revision } = conversation;
  const isKept = conversations.has(conversation) && !isEmpty(conversation);
  // Another tab has changed it too, and neither may lose its text.
  if (stored && stored.revision !== revision) {
    conversations.add(stored);
    Object.assign(conversation, { id: newId(), name: `${title(conversation)} (copy)` });
    onChange();
  }
  if (isKept) rows.put({ ...conversation, revision: revision + 1 });
  else rows.delete(conversation.id);
  await new Promise((resolve, reject) => {
    rows.transaction.oncomplete = resolve;
    rows.transaction.onabort = () => reject(rows.transaction.error);
  });
  conversation.revision = revision + 1;
  if (!unsaved.get(conversation)) unsaved.delete(conversation);
  if (unsaved.size === 0) say("#unsaved", "");
  tabs.postMessage(conversation.id);
}

/** Changes that come while it is being written share the next write. @param {Conversation} conversation */
export function save(conversation) {
  if (unsaved.get(conversation)) return;
  unsaved.set(conversation, true);
  writes = writes.then(() => write(conversation)).catch(warn);
}

/**
 * Reads what is stored, and from then on what other tabs store.
 * @param {() => void} changed @param {(conversation: Conversation) => boolean} isBusy Such a one is left as it is.
 */
export async function follow(changed, isBusy) {
  onChange = changed;
  /** @param {string} id */
  const takeIn = async (id) => {
    const stored = await result((await table("readonly")).get(id));
    const own = [...conversations].find((conversation) => conversation.id === id);
    if (own && (unsaved.has(own) || isBusy(own))) return;
    if (stored) conversations.add(Object.assign(own ?? {}, { edit: undefined }, stored));
    else if (own) conversations.delete(own);
    changed();
  };
  tabs.onmessage = ({ data }) => takeIn(data).catch(warn);
  addEventListener("beforeunload", (event) => unsaved.size > 0 && event.preventDefault());
  const stored = await table("readonly").then((rows) => result(rows.getAll())).catch(warn);
  for (const conversation of stored ?? []) conversations.add(conversation);
}

/**
 * Reads a small preference, after setting it if a `value` is given. A browser that forbids storage forgets them.
 * @param {string} name @param {unknown} [value] @param {"localStorage" | "sessionStorage"} place
 */
export function preference(name, value, place = "localStorage") {
  const key = `${DATABASE}-${VERSION}-${name}`;
  try {
    if (value !== undefined) globalThis[place].setItem(key, JSON.stringify(value));
    return JSON.parse(globalThis[place].getItem(key) ?? "null");
  } catch {
    return value ?? null;
  }
}
