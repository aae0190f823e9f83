// The worker that holds one model. Ending it frees everything.
/** @import { Device, Problem, Progress } from "./index.d.ts" */
/** @import { Matrix, Model } from "./wasm/plain/surefoot_web.js" */
import { Downloads } from "./download.js";
import { failure, SurefootError } from "./errors.js";
import { fromHub, fromUrl } from "./sources.js";
import * as plain from "./wasm/plain/surefoot_web.js";
import * as relaxed from "./wasm/relaxed/surefoot_web.js";

/** @typedef {{ tell: (event: object) => void, pause: () => Promise<boolean> }} Call */

const PROGRESS_MILLISECONDS = 50;
/** Each read of a Blob is a trip to another process, so small ones are served from a piece of this size. */
const READ_AHEAD = 1 << 20;

/** A module whose one function is `v128 => i32x4.relaxed_trunc_f32x4_s(v128)`, section by section. */
const RELAXED_PROBE = Uint8Array.from(
  [
    [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0],
    [1, 6, 1, 0x60, 1, 0x7b, 1, 0x7b],
    [3, 2, 1, 0],
    [10, 9, 1, 7, 0, 0x20, 0, 0xfd, 0x81, 2, 0x0b],
  ].flat(),
);

const { default: start, mount, open } = WebAssembly.validate(RELAXED_PROBE) ? relaxed : plain;
const started = start();
// Each call reports it.
started.catch(() => {});
/** The calls that are under way and were not aborted. @type {Set<number>} */
const wanted = new Set();
/** @type {Model} */
let model;
let isOnGpu = false;

/** In OpenAI's form or in Ollama's. @param {unknown} prompt */
function hasImages(prompt) {
  const isImage = (/** @type {any} */ part) => String(part?.type).includes("image");
  const shows = (/** @type {any} */ turn) => turn?.images?.length || (Array.isArray(turn?.content) && turn.content.some(isImage));
  return Array.isArray(prompt) && prompt.some(shows);
}

const turns = new MessageChannel();
/** @type {(() => void)[]} */
const waiting = [];
turns.port1.onmessage = () => waiting.shift()?.();

/** Lets messages in, and a GPU get on. A timer that is set by another timer would take 4 ms. */
async function nextTurn() {
  await new Promise((resolve) => {
    waiting.push(() => resolve(undefined));
    turns.port2.postMessage(null);
  });
  if (isOnGpu) await new Promise((resolve) => setTimeout(resolve, 1));
}

/** @param {unknown} error @returns {Problem & { kind: string }} */
function explain(error) {
  if (typeof error === "string") return JSON.parse(error);
  if (error instanceof SurefootError) return { kind: error.kind, what: error.what, why: error.why, fix: error.fix };
  const fix = "It may have run out of memory: try a smaller model or context. Otherwise please report it.";
  return { kind: "Internal", what: "Surefoot's worker failed", why: String(error), fix };
}

/** @param {Omit<Device, "kind"> & { kind: string }} device @returns {Promise<Device>} */
async function named(device) {
  if (device.id === "cpu") return { ...device, kind: "cpu" };
  const info = (await /** @type {any} */ (navigator).gpu.requestAdapter({ powerPreference: "high-performance" }))?.info;
  const name = info?.description || [info?.vendor, info?.architecture].filter(Boolean).join(" ") || device.name;
  return { ...device, name, kind: device.kind === "software" ? "software" : "gpu" };
}

/** @param {Blob} blob @returns {(offset: number, length: number) => Uint8Array} */
function reader(blob) {
  let [first, bytes] = [0, new Uint8Array()];
  return (offset, length) => {
    if (offset < first || offset + length > first + bytes.length) {
      const piece = blob.slice(offset, offset + (length < READ_AHEAD / 8 ? READ_AHEAD : length));
      [first, bytes] = [offset, new Uint8Array(new FileReaderSync().readAsArrayBuffer(piece))];
    }
    return bytes.subarray(offset - first, offset - first + length);
  };
}

/** @param {Matrix} matrix */
function taken(matrix) {
  const { values, width, truncated } = matrix;
  matrix.free();
  return { values, width, truncated };
}

/** @type {Record<string, (call: Call, ...values: any[]) => Promise<any>>} */
const methods = {
  async listDevices() {
    const list = async (/** @type {string} */ id) => {
      try {
        return { ...(await named(JSON.parse((await open(id)).describe()).device)), status: "ready", problem: null };
      } catch (error) {
        const { what, why, fix } = explain(error);
        return { id, status: "unavailable", problem: { what, why, fix } };
      }
    };
    return [await list("webgpu"), await list("cpu")];
  },

  async load({ tell }, source, { device: request, hub, cache }, settings) {
    const opened = await open(String(request));
    const chosen = JSON.parse(opened.describe());
    const device = await named(chosen.device);
    const warn = (/** @type {Problem} */ warning) => tell({ warning });
    chosen.warnings.forEach(warn);
    tell({ device });

    let told = -Infinity;
    const onProgress = (/** @type {Progress} */ progress) => {
      if (progress.done !== progress.total && performance.now() < told + PROGRESS_MILLISECONDS) return;
      told = performance.now();
      tell(progress);
    };
    let files = source.files;
    if (!files) {
      const downloads = await Downloads.open({ cache, onProgress, warn });
      files = await (source.url ? fromUrl(source.url, downloads) : fromHub(source.hub, hub, downloads));
    }
    for (const [name, blob] of files) mount(name, blob.size, reader(blob));
    model = opened.load(settings, (done, total) => onProgress({ stage: "upload", done, total }));
    isOnGpu = device.id === "webgpu";
    const { task, context, warnings } = JSON.parse(model.describe());
    warnings.slice(chosen.warnings.length).forEach(warn);
    return { task, context, device, wasmBytes: (await started).memory.buffer.byteLength };
  },

  async generate({ tell, pause }, prompt, options) {
    if (hasImages(JSON.parse(prompt))) {
      throw failure("Input", "cannot use an image", "models in a browser read only text", "Leave it out.");
    }
    /** The time and the count of the first tokens. @type {[number, number] | undefined} */
    let first;
    const reply = await model.generate(prompt, options, pause, (text, tokens, reasoning, answer) => {
      const now = performance.now();
      first ??= [now, tokens];
      tell({ text, reasoning, answer, rate: tokens > first[1] && now > first[0] ? (1000 * (tokens - first[1])) / (now - first[0]) : null });
    });
    return JSON.parse(reply);
  },

  embed: async ({ pause }, texts, options) => taken(await model.embed(texts, options, pause)),
  logits: async ({ pause }, tokens, step) => taken(await model.logits(tokens, step, pause)),
};

// A trap leaves the module in no known state, and its promises pending.
for (const type of ["error", "unhandledrejection"]) {
  addEventListener(type, (event) => {
    const { error, reason } = /** @type {ErrorEvent & PromiseRejectionEvent} */ (event);
    event.preventDefault();
    postMessage({ fatal: true, error: explain(error ?? reason) });
  });
}

addEventListener("message", async ({ data: { id, method, values, abort } }) => {
  if (abort !== undefined) return wanted.delete(abort);
  wanted.add(id);
  const tell = (/** @type {object} */ event) => postMessage({ id, event });
  const pause = () => nextTurn().then(() => !wanted.has(id));
  try {
    await started.catch((error) => {
      const fix = "Use a browser with WebAssembly SIMD, and serve the package's .wasm file.";
      throw failure("Device", "cannot start Surefoot", String(error), fix);
    });
    const value = await methods[method]?.({ tell, pause }, ...values);
    postMessage({ id, value }, { transfer: value?.values instanceof Float32Array ? [value.values.buffer] : [] });
  } catch (error) {
    postMessage({ id, error: explain(error), fatal: error instanceof WebAssembly.RuntimeError });
  }
  return wanted.delete(id);
});
