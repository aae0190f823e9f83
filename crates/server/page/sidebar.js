// The list of conversations: renaming, exporting and deleting them.
/** @import { Conversation } from "./types.d.ts" */
import { isEmpty, title } from "./conversation.js";
import { button, element, find, onAction, part, say, updateChildren } from "./dom.js";
import { complain } from "./problems.js";
import { exportJson, exportMarkdown } from "./sharing.js";
import { conversations, preference, save } from "./store.js";

/** Each undo brings back the last of these. @type {Conversation[]} */
const deleted = [];

/** @param {Conversation} current */
export function drawList(current) {
  const entry = (/** @type {Conversation} */ conversation) => {
    const [{ id }, name] = [conversation, title(conversation)];
    return element(
      "li",
      { "data-id": id },
      element("a", { href: `#${id}`, dir: "auto", title: name, "aria-current": conversation === current && "page" }, name),
      button("about", "⋯", { "aria-label": `Rename or export ${name}`, title: "Rename or export" }),
      button("remove", "✕", { "aria-label": `Delete ${name}`, title: "Delete" }),
    );
  };
  const listed = [...conversations].filter((conversation) => !isEmpty(conversation)).sort((a, b) => b.updated - a.updated);
  updateChildren(part("#conversations"), listed.map(entry));
  const last = deleted.at(-1);
  part("#deleted").hidden = !last;
  say("#deleted span", last ? `Deleted “${title(last)}”` : "");
}

/** @param {{ draw: () => void, open: (conversation: Conversation) => void, stop: (conversation: Conversation) => void }} page */
export function startSidebar({ draw, open, stop }) {
  const [name, dialog, theme] = [find("#name", HTMLInputElement), find("#about-dialog", HTMLDialogElement), find("#theme", HTMLSelectElement)];
  const of = (/** @type {HTMLElement} */ pressed) => [...conversations].find(({ id }) => id === pressed.closest("li")?.dataset.id);

  onAction(part("#conversations"), {
    about(pressed) {
      const conversation = of(pressed);
      if (!conversation) return;
      name.value = title(conversation);
      name.oninput = () => {
        conversation.name = name.value;
        save(conversation);
        draw();
      };
      part("#export-markdown").onclick = () => exportMarkdown(conversation);
      part("#export-json").onclick = () => exportJson(conversation).catch(complain);
      dialog.showModal();
      name.select();
    },
    remove(pressed) {
      const conversation = of(pressed);
      if (!conversation) return;
      stop(conversation);
      deleted.push(conversation);
      conversations.delete(conversation);
      save(conversation);
      draw();
      part("#undo").focus();
    },
  });
  part("#undo").addEventListener("click", () => {
    const conversation = deleted.pop();
    if (!conversation) return;
    conversations.add(conversation);
    save(conversation);
    open(conversation);
  });

  theme.value = preference("theme") ?? "";
  document.documentElement.dataset.theme = theme.value;
  theme.addEventListener("change", () => {
    document.documentElement.dataset.theme = preference("theme", theme.value);
  });
}
