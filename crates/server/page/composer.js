// The box for a message, with its attachments and the conversation's settings. All of it is saved as it is typed.
/** @import { Conversation } from "./types.d.ts" */
import { attachment, preview } from "./attachments.js";
import { path } from "./conversation.js";
import { button, element, find, onAction, part, say, updateChildren } from "./dom.js";
import { complain, said } from "./problems.js";
import { preference, save } from "./store.js";

const [box, settings] = [find("#message", HTMLTextAreaElement), find("#settings", HTMLFormElement)];

/** What the box shows. @param {Conversation} conversation */
export const pending = ({ edit, draft }) => edit ?? draft;

/** @param {Conversation} conversation @param {boolean} isBusy */
export function drawComposer(conversation, isBusy) {
  const { text, attachments } = pending(conversation);
  if (box.value !== text) box.value = text;
  const detach = (/** @type {string} */ name, /** @type {number} */ at) => button("detach", "✕", { "aria-label": `Remove ${name}`, "data-at": at });
  updateChildren(part("#attached"), attachments.map((attached, at) => element("li", {}, preview(attached), detach(attached.name, at))));
  part("#editing").hidden = !conversation.edit;
  if (!isBusy && document.activeElement === part("#stop")) box.focus();
  part("#stop").hidden = !isBusy;
  part("#send").ariaDisabled = String(isBusy);
  part("#show-settings").classList.toggle("changed", Object.values(conversation.settings).some(Boolean));

  const { used, context } = path(conversation, conversation.last).findLast(({ reply }) => reply.used)?.reply ?? {};
  part("#context").hidden = !(used && context);
  if (!(used && context)) return;
  find("#context meter", HTMLMeterElement).value = used / context;
  say("#context span", `${used.toLocaleString("en")} of ${context.toLocaleString("en")}`);
}

/** @param {{ current: () => Conversation, draw: () => void, drawList: () => void, send: () => void, takesImages: boolean }} page */
export function startComposer({ current, draw, drawList, send, takesImages }) {
  /** @param {Conversation} conversation */
  const changed = (conversation) => {
    save(conversation);
    draw();
    box.focus();
  };
  const typed = () => {
    pending(current()).text = box.value;
    save(current());
    drawList();
  };
  box.addEventListener("input", typed);
  // Something may have been typed while the page was starting.
  if (box.value) {
    box.value = [pending(current()).text, box.value].filter(Boolean).join("\n");
    typed();
  }
  box.addEventListener("keydown", (event) => {
    // With an input method Enter picks a word, and a phone has no Shift for a new line.
    const isForText = event.shiftKey || event.isComposing || event.keyCode === 229 || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || isForText) return;
    event.preventDefault();
    send();
  });
  part("#compose").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
    box.focus();
  });
  part("#cancel-edit").addEventListener("click", () => changed(Object.assign(current(), { edit: undefined })));

  /** @param {Event} event @param {FileList | null | undefined} files */
  const attach = async (event, files) => {
    if (!files?.length) return;
    event.preventDefault();
    const conversation = current();
    const results = await Promise.allSettled([...files].map((file) => attachment(file, takesImages)));
    pending(conversation).attachments.push(...results.flatMap((result) => (result.status === "fulfilled" ? [result.value] : [])));
    complain(results.flatMap((result) => (result.status === "rejected" ? [said(result.reason)] : [])).join("\n"));
    save(conversation);
    draw();
  };
  const picker = find("#attachments", HTMLInputElement);
  part("#attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", (event) => {
    attach(event, picker.files);
    picker.value = "";
  });
  // A spreadsheet or a word processor copies a picture of its text too.
  box.addEventListener("paste", (event) => event.clipboardData?.getData("text/plain") || attach(event, event.clipboardData?.files));
  addEventListener("dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => attach(event, event.dataTransfer?.files));
  onAction(part("#attached"), {
    detach({ dataset }) {
      pending(current()).attachments.splice(Number(dataset.at), 1);
      changed(current());
    },
  });

  const dialog = find("#settings-dialog", HTMLDialogElement);
  const fields = /** @type {HTMLInputElement[]} */ ([...settings.querySelectorAll("[name]")]);
  part("#show-settings").addEventListener("click", () => {
    for (const field of fields) field.value = current().settings[field.name] ?? "";
    dialog.showModal();
  });
  settings.addEventListener("input", () => {
    const valid = fields.filter((field) => field.validity.valid).map(({ name, value }) => [name, value]);
    current().settings = preference("settings", { ...current().settings, ...Object.fromEntries(valid) });
    save(current());
  });
  dialog.addEventListener("cancel", (event) => settings.reportValidity() || event.preventDefault());
  dialog.addEventListener("close", draw);
}
