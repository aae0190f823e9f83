// Files that go with a message.
/** @import { Attachment } from "./types.d.ts" */
import { element, size } from "./dom.js";

/** These are the server's limits, for an image and for the rest of a request. */
const LARGEST = { image: 50e6, text: 8e6 };
const IMAGE_TYPE = /^image\/(png|jpeg|webp|gif)$/;

/** @type {WeakMap<Blob, string>} */
const addresses = new WeakMap();

/** @param {Blob} blob @param {"readAsText" | "readAsDataURL"} method @returns {Promise<string>} */
function read(blob, method) {
  const reader = new FileReader();
  return new Promise((resolve, reject) => {
    reader.onloadend = () => (reader.error ? reject(reader.error) : resolve(String(reader.result)));
    reader[method](blob);
  });
}

export const dataUrl = (/** @type {Blob} */ image) => read(image, "readAsDataURL");

/** @param {File} file @param {boolean} takesImages @returns {Promise<Attachment>} */
export async function attachment(file, takesImages) {
  const { name, type } = file;
  /** @param {string} why @returns {never} */
  const refuse = (why) => {
    throw new Error(`${name} is not attached: ${why}.`);
  };
  const unreadable = () => refuse("it cannot be read. It may be a folder");
  const kind = IMAGE_TYPE.test(type) ? "image" : "text";
  if (kind === "image" && !takesImages) refuse("a model in the browser reads only text");
  if (file.size > LARGEST[kind]) refuse(`it has ${size(file.size)}, and the limit for ${kind === "image" ? "an image" : "text"} is ${size(LARGEST[kind])}`);
  // A copy, since the file may change or go.
  if (kind === "image") return { name, image: new Blob([await file.arrayBuffer().catch(unreadable)], { type }) };
  const text = await read(file, "readAsText").catch(unreadable);
  if (/[\0\uFFFD]/.test(text) || text.startsWith("%PDF-")) {
    refuse(`it is not text in UTF-8 or UTF-16${takesImages ? ", nor a PNG, JPEG, WebP or GIF image" : ""}`);
  }
  return { name, text: text.replace(/\r\n?/g, "\n") };
}

/** @param {Attachment} attachment */
export function preview({ name, image }) {
  if (!image) return element("span", {}, name);
  if (!addresses.has(image)) addresses.set(image, URL.createObjectURL(image));
  return element("img", { src: addresses.get(image), alt: name });
}
