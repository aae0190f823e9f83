// Downloads, through the browser's Cache Storage. An entry appears there only when its last byte has come.
/** @import { Problem, Progress } from "./index.d.ts" */
import { failure, SurefootError } from "./errors.js";

/** The number is the version of what is kept: responses, by URL, with the header below. */
const CACHE = "surefoot-1";
const VALIDATOR = "surefoot-validator";

/** @typedef {{ cache: boolean, onProgress: (progress: Progress) => void, warn: (problem: Problem) => void }} Settings */

export async function clearCache() {
  await globalThis.caches?.delete(CACHE);
}

/** @param {unknown} error */
const said = (error) => (error instanceof Error ? error.message : String(error));

/** @param {Response} response */
const validator = ({ headers }) => headers.get("etag") ?? headers.get("last-modified") ?? "";

export class Downloads {
  /** @param {Settings} settings @param {Cache | undefined} store */
  constructor(settings, store) {
    this.settings = settings;
    this.store = store;
  }

  /** @param {Settings} settings */
  static async open(settings) {
    try {
      return new Downloads(settings, settings.cache ? await caches.open(CACHE) : undefined);
    } catch (error) {
      const fix = "Serve the page by HTTPS or from localhost, and let it store data.";
      settings.warn({ what: "downloads will not be kept", why: said(error), fix });
      return new Downloads(settings, undefined);
    }
  }

  /** A kept response that the server has not changed since. One that cannot be asked is trusted. @param {string} url @param {boolean} isFixed */
  async #kept(url, isFixed) {
    const kept = await this.store?.match(url);
    if (!kept || isFixed) return kept;
    const now = await fetch(url, { method: "HEAD", cache: "no-store" }).catch(() => undefined);
    return !now || (now.ok && validator(now) !== "" && validator(now) === kept.headers.get(VALIDATOR)) ? kept : undefined;
  }

  /**
   * The whole of a file, or nothing if it is `optional` and not there. `isFixed` says that the URL never changes.
   * @param {string} url @param {{ isFixed?: boolean, optional?: boolean }} kind
   * @returns {Promise<Blob | undefined>}
   */
  async get(url, { isFixed = false, optional = false }) {
    const kept = await this.#kept(url, isFixed);
    if (kept) return kept.blob();
    const what = `cannot download ${url}`;
    // The browser's HTTP cache would hold a second copy.
    const response = await fetch(url, { cache: "no-store" }).catch((error) => {
      if (optional && !navigator.onLine) return new Response(null, { status: 404 });
      throw failure("Io", what, said(error), "Check the connection, and that the server allows this origin.");
    });
    // Many servers answer with their front page for what they do not have.
    const isPage = response.headers.get("content-type")?.startsWith("text/html");
    if (optional && (response.status === 404 || (response.ok && isPage))) return undefined;
    if (!response.ok || !response.body) {
      const isAbsent = [401, 403, 404].includes(response.status);
      const fix = isAbsent ? "Check the name. Download a gated model yourself, and pick its files." : "Try again.";
      throw failure(isAbsent ? "Model" : "Io", what, `the server answered ${response.status}`, fix);
    }
    return this.#save(url, response, response.body);
  }

  /** @param {string} url @param {Response} response @param {ReadableStream<Uint8Array>} body */
  async #save(url, response, body) {
    const stated = Number(response.headers.get("content-length")) || null;
    const total = response.headers.has("content-encoding") ? null : stated;
    const file = new URL(url).pathname.split("/").pop();
    let done = 0;
    const cutShort = () => {
      const why = `the connection ended after ${done}${total ? ` of ${total}` : ""} bytes`;
      return failure("Io", `cannot download ${url}`, why, "Try again. Nothing of it was kept.");
    };
    /** @type {SurefootError | undefined} */
    let fault;
    const reader = body.getReader();
    const counted = new ReadableStream({
      pull: async (controller) => {
        const next = await reader.read().catch(() => undefined);
        if (!next || (next.done && done < (total ?? 0))) {
          fault = cutShort();
          controller.error(fault);
        } else if (next.done) controller.close();
        else {
          done += next.value.length;
          // Another origin's compression cannot be seen, and then its length is not the file's.
          this.settings.onProgress({ stage: "download", file, done, total: total && Math.max(total, done) });
          controller.enqueue(next.value);
        }
      },
      cancel: (reason) => reader.cancel(reason),
    });
    const whole = new Response(counted, { headers: { [VALIDATOR]: validator(response) } });
    try {
      if (!this.store) return await whole.blob();
      await this.store.put(url, whole);
      const kept = await this.store.match(url);
      if (kept) return await kept.blob();
      throw new Error("the browser has already evicted it");
    } catch (error) {
      throw fault ?? (error instanceof SurefootError ? error : await noRoom(url, total ?? done, error));
    }
  }
}

/** @param {string} url @param {number} bytes @param {unknown} error */
async function noRoom(url, bytes, error) {
  const { usage = 0, quota = 0 } = (await navigator.storage?.estimate().catch(() => undefined)) ?? {};
  const [needed, used, allowed] = [bytes, usage, quota].map((size) => `${(size / 1e6).toFixed(1)} MB`);
  const why = `it has ${needed}, this site uses ${used} of its quota of ${allowed}, and the browser says: ${said(error)}`;
  return failure("Io", `cannot store ${url}`, why, "Call clearCache(), free some disk space, leave private browsing, or load with cache: false.");
}
