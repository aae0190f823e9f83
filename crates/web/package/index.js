// The side of the package that runs in the caller's thread. It only passes messages.
/** @import * as api from "./index.d.ts" */
import { plain, withHint } from "./address.js";
import { Channel } from "./channel.js";
import { failure, SurefootError } from "./errors.js";
import { HUB } from "./sources.js";

export { clearCache, storedModels } from "./stored.js";
export { SurefootError };

/** JSON would turn a number that is not finite into null, which means the default. @param {unknown} value */
function json(value) {
  return JSON.stringify(value ?? null, (key, item) => {
    if (typeof item !== "number" || Number.isFinite(item)) return item;
    throw failure("Usage", `cannot use ${key}`, `it is ${item}`, "Leave it out for the default.");
  });
}

/** @implements {api.Generation} */
class Generation {
  /** @type {number | null} */
  tokensPerSecond = null;
  reasoning = "";
  answer = "";
  /** @type {string[]} */
  #pieces = [];
  #wake = () => {};
  #isOver = false;
  #stopper = new AbortController();
  /** @type {Promise<api.Reply>} */
  #reply;

  /** @param {Channel} channel @param {string | api.Message[]} prompt @param {api.GenerateOptions} options */
  constructor(channel, prompt, { signal, ...options }) {
    const either = signal ? AbortSignal.any([signal, this.#stopper.signal]) : this.#stopper.signal;
    this.#reply = channel.call("generate", [json(prompt), json(options)], either, ({ text, reasoning, answer, rate }) => {
      this.reasoning += reasoning;
      this.answer += answer;
      if (text) this.#pieces.push(text);
      this.tokensPerSecond = rate;
      this.#wake();
    });
    const end = () => {
      this.#isOver = true;
      this.#wake();
    };
    this.#reply.then(end, end);
  }

  async *[Symbol.asyncIterator]() {
    try {
      while (this.#pieces.length > 0 || !this.#isOver) {
        const piece = this.#pieces.shift();
        if (piece) yield piece;
        else {
          await new Promise((resolve) => {
            this.#wake = () => resolve(undefined);
          });
        }
      }
      await this.#reply;
    } finally {
      this.#stopper.abort();
    }
  }

  reply() {
    return this.#reply;
  }
}

/** @param {{ values: Float32Array, width: number }} matrix */
function rows({ values, width }) {
  return Array.from({ length: values.length / width }, (_, row) => values.subarray(row * width, (row + 1) * width));
}

/** @type {typeof api.load} */
export async function load(source, options = {}) {
  const { device = "auto", hub = HUB, cache = true, signal, ...rest } = options;
  const { onDevice, onProgress, onWarning, ...settings } = rest;
  const values = [plain(source), { device, hub, cache }, json(settings)];
  /** @type {api.Problem[]} */
  const warnings = [];
  const warn = (/** @type {api.Problem} */ problem) => {
    warnings.push(problem);
    if (onWarning) onWarning(problem);
    else console.warn(new SurefootError("Warning", problem).message);
  };
  const channel = new Channel();
  const facts = await channel
    .call("load", values, signal, (event) => {
      if (event.warning) warn(event.warning);
      else if (event.device) onDevice?.(event.device);
      else onProgress?.(event);
    })
    .catch((error) => {
      channel.close(error);
      throw withHint(error, source);
    });
  return {
    ...facts,
    warnings,
    generate: (prompt, options = {}) => new Generation(channel, prompt, options),
    chat: (messages, options = {}) => new Generation(channel, messages, options),
    async embed(texts, { signal, ...options } = {}) {
      const matrix = await channel.call("embed", [json(texts), json(options)], signal);
      if (matrix.truncated > 0) {
        const why = `they have more than ${facts.context} tokens`;
        warn({ what: `${matrix.truncated} of the texts were cut`, why, fix: "Split them to embed all of each." });
      }
      return rows(matrix);
    },
    logits: async (tokens, { step = 2 ** 30, signal } = {}) => rows(await channel.call("logits", [json(tokens), step], signal)),
    free: () => channel.close(failure("Usage", "cannot use the model", "it was freed", "Load it again.")),
  };
}

/** @type {typeof api.listDevices} */
export async function listDevices() {
  const channel = new Channel();
  try {
    return await channel.call("listDevices", [], undefined);
  } finally {
    channel.close(undefined);
  }
}
