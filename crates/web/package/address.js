// Reads what a caller gives as a model's source.
/** @import * as api from "./index.d.ts" */
import { failure, SurefootError } from "./errors.js";

const WHOLE = "Give a whole address, such as https://example.com/model.gguf, or a Hugging Face id.";
/** Such as `localhost:8000/`, whose host a browser would take for a scheme. */
const HOST_AND_PORT = /^[\w.-]+:\d+(\/|$)/;

/** @param {string} text */
function address(text) {
  const refusal = (/** @type {string} */ why, fix = WHOLE) => failure("Usage", `cannot use the address ${text}`, why, fix);
  if (HOST_AND_PORT.test(text)) throw refusal("it does not start with http:// or https://", `Try http://${text}.`);
  if (/^(file:|[a-z]:[\\/]|~\/)/i.test(text) && location.protocol !== "file:") {
    throw refusal("it is a path on this computer, which a page may not open", "Pick the file instead.");
  }
  const base = globalThis.document?.baseURI ?? location.href;
  if (!URL.canParse(text, base) || /^https?:\/?$/i.test(text)) throw refusal("it names no valid server");
  const url = new URL(text, base);
  if (!url.pathname.startsWith("/")) throw refusal("it does not start with http:// or https://");
  return url.href;
}

/** @param {api.Source} source @returns {{ hub: string } | { url: string } | { files: [string, Blob][] }} */
export function plain(source) {
  if (source instanceof URL) return { url: address(source.href) };
  if (typeof source === "string") {
    const isUrl = /^(https?:|file:|\.{0,2}\/)|\/$|\.gguf$/i.test(source) || HOST_AND_PORT.test(source);
    return isUrl ? { url: address(source) } : { hub: source };
  }
  const files = source instanceof Blob ? [source] : [...(source ?? [])];
  if (files.length === 0 || !files.every((file) => file instanceof File)) {
    throw failure("Usage", "cannot load a model", "no id, URL or file was given", "Give one.");
  }
  // A picked folder's own name comes first in each path.
  return { files: files.map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name, file]) };
}

/** `example.com/model.gguf` is a path from the page's own address, which is seldom what is meant if it is not there. @param {unknown} error @param {api.Source} source */
export function withHint(error, source) {
  const host = typeof source === "string" && /^(localhost|[\w.-]+\.[a-z]{2,}|(\d+\.){3}\d+)(?=\/)/i.exec(source)?.[0];
  if (!host || !(error instanceof SurefootError) || !error.what.startsWith("cannot download")) return error;
  return failure(error.kind, error.what, error.why, `If ${host} is a server, start the address with https:// or http://.`);
}
