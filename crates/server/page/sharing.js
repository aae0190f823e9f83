// Takes text out of the page: to the clipboard, or to a file.
/** @import { Conversation } from "./types.d.ts" */
import { messages, path, title, worded } from "./conversation.js";
import { element } from "./dom.js";
import { complain } from "./problems.js";

const COPIED_MILLISECONDS = 1500;

/** `navigator.clipboard` is missing on a page that comes by plain HTTP from another machine. @param {string} text @param {HTMLElement} button */
export function copy(text, button) {
  const fill = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) return complain("The browser does not let this page copy. Select the text, and copy it yourself.");
  const words = button.textContent;
  if (words === "Copied") return;
  button.textContent = "Copied";
  setTimeout(() => button.replaceChildren(words ?? ""), COPIED_MILLISECONDS);
}

/** @param {Conversation} conversation @param {string} extension @param {string} text */
function download(conversation, extension, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  const name = title(conversation).replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat";
  element("a", { href, download: `${name}.${extension}` }).click();
}

/** The version that is shown, as the server's API and the terminal's /load take it. @param {Conversation} conversation */
export async function exportJson(conversation) {
  const all = await messages(conversation, path(conversation, conversation.last));
  download(conversation, "json", `${JSON.stringify({ messages: all })}\n`);
}

/** The same for people to read, with the thinking. @param {Conversation} conversation */
export function exportMarkdown(conversation) {
  const { system } = conversation.settings;
  const rounds = path(conversation, conversation.last).flatMap(({ question, reply }) => {
    const images = question.attachments.map(({ name, image }) => image && `(Image: ${name})`);
    const thinking = reply.thinking ? `> ${reply.thinking.replaceAll("\n", "\n> ")}` : "";
    return ["## You", ...images, worded(question), `## ${reply.model}`, thinking, reply.text];
  });
  const parts = [`# ${title(conversation)}`, system && `## System\n\n${system}`, ...rounds];
  download(conversation, "md", `${parts.filter(Boolean).join("\n\n")}\n`);
}
