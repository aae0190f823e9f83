// Downloads, through the browser's Cache Storage. An entry appears there only when its last byte has come.
/** @import { Problem, Progress } from "./index.d.ts" */
import { failure, SurefootError } from "./errors.js";

/** The number is the version of what is kept: responses, by URL, with the header below. */
export const CACHE = "surefoot-1";
const VALIDATOR = "surefoot-validator";
/** How long a server may take to start its answer: about a file that is kept, and with one that is not. */
const [CHECK_SECONDS, DOWNLOAD_SECONDS] = [5, 60];

/** @typedef {{ cache: boolean, onProgress: (progress: Progress) => void, warn: (problem: Problem) => void }} Settings */

/**
 * `isFixed` says that what is at the URL never changes, and `isList` that it may change and keep its size.
 * @typedef {{ isFixed?: boolean, isList?: boolean, isGguf?: boolean, optional?: boolean }} Kind
 */

/** @param {unknown} error */
const said = (error) => (error instanceof Error ? error.message : String(error));

/** @param {Response} response */
const validator = ({ headers }) => headers.get("etag") ?? headers.get("last-modified") ?? "";

/** The browser's HTTP cache would hold a second copy. The body may take any time. @param {string} url @param {string} method @param {number} seconds */
async function answer(url, method, seconds) {
  const stopper = new AbortController();
  const timer = setTimeout(() => stopper.abort(new Error(`no answer came in ${seconds} seconds`)), 1000 * seconds);
  return fetch(url, { method, cache: "no-store", signal: stopper.signal }).finally(() => clearTimeout(timer));
}

export class Downloads {
  /** Once the server has failed to answer about a file that is kept, it is not waited for again. */
  #isDown = false;
  #hasWarned = false;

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

  /**
   * What is kept of `url`, unless its server says that it has changed or gone.
   * @param {string} url @param {Kind} kind
   */
  async #kept(url, { isFixed, isList }) {
    const kept = await this.store?.match(url);
    const blob = await kept?.blob();
    if (!blob || isFixed || this.#isDown) return blob;
    const ask = (/** @type {string} */ method) => answer(url, method, CHECK_SECONDS).catch(said);
    let now = await ask("HEAD");
    // Some servers know no HEAD, and a signed address is good for one method.
    if (typeof now !== "string" && [403, 405, 501].includes(now.status)) now = await ask("GET");
    if (typeof now !== "string") await now.body?.cancel();
    const doubt = (/** @type {string} */ why, /** @type {string} */ fix) => {
      if (!this.#hasWarned) this.settings.warn({ what: "the model is used as it was stored", why, fix });
      this.#hasWarned = true;
      return blob;
    };
    if (typeof now === "string" || now.status >= 500 || [408, 429].includes(now.status)) {
      this.#isDown = true;
      const why = `${new URL(url).host} cannot say whether it has changed (${typeof now === "string" ? now : `it answered ${now.status}`})`;
      return doubt(why, "Load it again later to check.");
    }
    if (!now.ok) return undefined;
    if (validator(now)) return validator(now) === kept?.headers.get(VALIDATOR) ? blob : undefined;
    const length = now.headers.get("content-length");
    if (isList || (length !== null && Number(length) !== blob.size)) return undefined;
    return doubt("its server shows this page no ETag or date, so a change would be noticed only by its size", "Delete the stored model to download it again.");
  }

  /** The whole of a file, or nothing if it is `optional` and not there. @param {string} url @param {Kind} kind @returns {Promise<Blob | undefined>} */
  async get(url, kind) {
    const blob = (await this.#kept(url, kind)) ?? (await this.#fetched(url, kind));
    const start = await blob?.slice(0, 1000).text();
    const isPage = /^\s*<(!doctype|!--|\?xml|html|head|body|title)/i.test(start ?? "") && !kind.optional;
    if (!blob || !(isPage || (kind.isGguf && !start?.startsWith("GGUF")))) return blob;
    await this.store?.delete(url);
    const fix = "Give the address of a GGUF file itself, that of a model's folder with a slash at its end, or a Hugging Face id such as owner/name.";
    throw failure("Model", `cannot download a model from ${url}`, isPage ? "that is a web page" : "that is not a GGUF file", fix);
  }

  /** @param {string} url @param {Kind} kind */
  async #fetched(url, { optional }) {
    // The weights come last, so a model that is stored whole has all the optional files that its server had.
    if (optional && this.#isDown) return undefined;
    const what = `cannot download ${url}`;
    const response = await answer(url, "GET", DOWNLOAD_SECONDS).catch((error) => {
      throw failure("Io", what, said(error), "Check the address, the connection, and that the server allows this origin.");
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
