// Calls to one worker.
import { failure, SurefootError } from "./errors.js";

/** @typedef {{ resolve: (value: any) => void, reject: (error: unknown) => void, onEvent?: (event: any) => void }} Call */

export class Channel {
  #worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  /** @type {Map<number, Call>} */
  #calls = new Map();
  #next = 0;
  /** @type {{ reason: unknown } | undefined} */
  #closed;

  constructor() {
    this.#worker.onmessage = ({ data }) => {
      const call = this.#calls.get(data.id);
      if (data.fatal) this.close(new SurefootError(data.error.kind, data.error));
      else if (data.error) call?.reject(new SurefootError(data.error.kind, data.error));
      else if (data.event) call?.onEvent?.(data.event);
      else call?.resolve(data.value);
    };
    this.#worker.onerror = (event) => {
      const fix = "Serve the package from the page's own origin, and allow workers and WebAssembly in its policy.";
      this.close(failure("Io", "cannot run Surefoot's worker", event.message || "it did not load", fix));
    };
  }

  /**
   * @param {string} method @param {unknown[]} values
   * @param {AbortSignal | undefined} signal @param {(event: any) => void} [onEvent]
   * @returns {Promise<any>}
   */
  async call(method, values, signal, onEvent) {
    if (this.#closed) throw this.#closed.reason;
    signal?.throwIfAborted();
    const id = this.#next++;
    const abort = () => {
      this.#worker.postMessage({ abort: id });
      this.#calls.get(id)?.reject(signal?.reason);
    };
    signal?.addEventListener("abort", abort);
    try {
      return await new Promise((resolve, reject) => {
        this.#calls.set(id, { resolve, reject, onEvent });
        this.#worker.postMessage({ id, method, values });
      });
    } finally {
      this.#calls.delete(id);
      signal?.removeEventListener("abort", abort);
    }
  }

  /** Ends the worker, and rejects every call, now and later. @param {unknown} reason */
  close(reason) {
    this.#closed ??= { reason };
    this.#worker.terminate();
    for (const call of this.#calls.values()) call.reject(reason);
  }
}
