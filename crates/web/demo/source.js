// Replies from a model that runs in this tab. The rest of the page is the server's, in crates/server/page.
/** @import { Device, Model, Problem, Progress } from "../package/index.js" */
import { listDevices, load, SurefootError, storedModels } from "../package/index.js";
import { start } from "./app.js";
import { button, element, onAction, part, say, size, updateChildren } from "./dom.js";
import { complain, fitted, said } from "./problems.js";
import { preference } from "./store.js";

const SUGGESTED = { "HuggingFaceTB/SmolLM2-135M-Instruct": "271 MB", "HuggingFaceTB/SmolLM2-360M-Instruct": "726 MB" };
const DEVICES = { auto: "The best there is", webgpu: "WebGPU only", cpu: "CPU" };
/** By an error's kind, for one whose own remedy is for programs. @type {Record<string, string>} */
const ADVICE = {
  Device: "Choose another device under Model.",
  OutOfMemory: "Choose a smaller model or context under Model.",
  Io: "Delete a stored model under Model, or download the file yourself and pick it.",
  Usage: "Check the settings.",
  Model: "Choose another model.",
  Warning: "",
};

const options = (/** @type {Record<string, string>} */ all) => Object.entries(all).map(([value, words]) => element("option", { value }, words));
const opener = element("button", { type: "button", "aria-expanded": "true", "aria-controls": "loader" });
const address = element("input", { list: "suggested", spellcheck: "false", autocapitalize: "off", required: true });
const picker = element("input", { id: "files", type: "file", multiple: true, hidden: true });
const device = element("select", {}, options(DEVICES));
const context = element("input", { type: "number", min: 1, placeholder: "up to 4096" });
const hub = element("input", { type: "url", placeholder: "https://huggingface.co" });
const [stored, bar] = [element("ul", { id: "stored", class: "plain whole faint", "aria-label": "Stored models" }), element("progress", { "aria-label": "Loading" })];
const [cancel, unload] = [button("cancel", "Cancel"), button("unload", "Unload", { class: undefined })];
const progress = element("div", { class: "row" }, bar, element("p", { id: "stage", class: "faint" }), cancel);
const form = element(
  "form",
  { id: "loader" },
  element("label", { class: "whole" }, "A Hugging Face id or a URL", address),
  element("datalist", { id: "suggested" }, options(SUGGESTED)),
  element("label", {}, "Device", device),
  element("label", {}, "Context, in tokens", context),
  element("label", {}, "Mirror of Hugging Face", hub),
  element("div", { class: "row whole" }, element("button", { type: "submit" }, "Load"), button("pick", "Pick files", { class: undefined }), unload, picker),
  stored,
  element("p", { id: "devices", class: "whole faint" }),
);

/** @type {{ model: Model, name: string } | undefined} */
let running;
/** What the field for an address stands for, until something is typed there. @type {File[] | undefined} */
let picked;
/** Stops the load that is under way. @type {AbortController | undefined} */
let loading;

const mirror = () => (hub.validity.valid && hub.value) || undefined;

/** @param {unknown} error */
const worded = (error) => (error instanceof SurefootError ? fitted(error.message, ADVICE[error.kind] ?? ADVICE.Model) : said(error));

/** @param {Device} device */
const placed = ({ id, name, kind, kernels }) => `${id} (${id === "cpu" ? kernels : name}${kind === "software" ? ", software" : ""})`;

/** @param {boolean} isOpen */
function draw(isOpen = !form.hidden) {
  if (!isOpen && form.contains(document.activeElement)) part("#message").focus();
  [form.hidden, opener.ariaExpanded] = [!isOpen, String(isOpen)];
  [progress.hidden, unload.hidden] = [!loading, !running];
  opener.textContent = `Model: ${running?.name ?? "none"}`;
  const { model } = running ?? {};
  say("#status", model ? `${placed(model.device)} · context ${model.context}` : "What you type stays on this machine.");
  say("#warnings", (model?.warnings ?? []).map((/** @type {Problem} */ problem) => worded(new SurefootError("Warning", problem))).join("\n"));
}

async function listStored() {
  const row = (/** @type {{ source: string, bytes: number }} */ { source, bytes }) => {
    const actions = [button("use", "Load", { "aria-label": `Load ${source}` }), button("remove", "Delete", { "aria-label": `Delete ${source}` })];
    return element("li", { class: "row", "data-source": source }, element("span", {}, `${source}, ${size(bytes)}`), actions);
  };
  updateChildren(stored, (await storedModels({ hub: mirror() })).map(row));
}

/** @param {Progress} progress */
function showProgress({ stage, file, done, total }) {
  say("#stage", `${stage === "download" ? `Downloading ${file}` : "Loading"}: ${size(done)}${total ? ` of ${size(total)}` : ""}`);
  if (total) bar.value = done / total;
}

/** The model that runs goes on until the new one is known to work. */
async function open() {
  loading?.abort();
  const [name, stopper] = [address.value.trim(), new AbortController()];
  loading = stopper;
  complain("");
  say("#stage", "Starting");
  bar.removeAttribute("value");
  draw();
  try {
    const choices = { device: /** @type {"auto"} */ (device.value), context: context.valueAsNumber || undefined, hub: mirror() };
    const model = await load(picked ?? name, { ...choices, signal: stopper.signal, onProgress: showProgress, onWarning() {} });
    if (model.task !== "generate") {
      model.free();
      throw new Error(`${name} embeds texts, and cannot chat. ${ADVICE.Model}`);
    }
    running?.model.free();
    running = { model, name };
    preference("loaded", [picked ? "" : name, device.value, context.value, hub.value]);
    draw(false);
  } catch (error) {
    const lacksRoom = running && error instanceof SurefootError && ["OutOfMemory", "Internal"].includes(error.kind);
    if (!stopper.signal.aborted) complain(worded(error) + (lacksRoom ? " Or unload the running model first." : ""));
  }
  if (loading === stopper) loading = undefined;
  draw();
  await listStored();
}

const remembered = preference("loaded") ?? ["", "auto", "", ""];
[address.value, device.value, context.value, hub.value] = remembered;
address.value ||= Object.keys(SUGGESTED)[0];
part("#choice").append(opener);
part("#panel").append(form);
part("#panel").after(progress);
opener.addEventListener("click", () => draw(Boolean(form.hidden)));
hub.addEventListener("change", listStored);
address.addEventListener("input", () => {
  picked = undefined;
});
picker.addEventListener("change", () => {
  if (!picker.files?.length) return;
  picked = [...picker.files];
  const weights = picked.find(({ name }) => /\.(gguf|safetensors)$/i.test(name)) ?? picked[0];
  [address.value, picker.value] = [`${weights.name} (picked)`, ""];
  form.requestSubmit();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  open();
});
onAction(part("header"), {
  pick: () => picker.click(),
  cancel() {
    loading?.abort();
    opener.focus();
  },
  unload() {
    running?.model.free();
    running = undefined;
    address.focus();
    draw();
  },
  use(pressed) {
    [address.value, picked] = [pressed.closest("li")?.dataset.source ?? "", undefined];
    form.requestSubmit();
  },
  async remove(pressed) {
    const source = pressed.closest("li")?.dataset.source;
    address.focus();
    await (await storedModels({ hub: mirror() })).find((model) => model.source === source)?.remove();
    await listStored();
  },
});
draw();

await start({
  takesImages: false,
  model() {
    if (!running) throw new Error(loading ? "The model is still loading." : "Load a model first, under Model.");
    return running.name;
  },
  // Only the user starts a download.
  prefer() {},
  async write({ messages, sampling, think }, reply, signal) {
    const { model } = running ?? {};
    if (!model) throw new Error("The model was unloaded.");
    Object.assign(reply, { placement: placed(model.device), context: model.context });
    const inCamelCase = Object.entries(sampling).map(([name, value]) => [name.replace(/_(.)/g, (_, next) => next.toUpperCase()), value]);
    const settings = { ...Object.fromEntries(inCamelCase), think: think && think !== "none" && think, signal };
    try {
      const generation = model.chat(/** @type {{ role: string, content: string }[]} */ (messages), settings);
      const note = () => Object.assign(reply, { text: generation.answer, thinking: generation.reasoning, speed: generation.tokensPerSecond ?? undefined });
      for await (const _ of generation) note();
      const { tokens, promptTokens, finishReason } = await generation.reply();
      Object.assign(note(), { tokens: tokens.length, used: promptTokens.length + tokens.length, end: finishReason });
    } catch (error) {
      if (error instanceof SurefootError && error.kind === "ContextLength") reply.end = "context";
      else throw new Error(running?.model === model ? worded(error) : "The model was unloaded before the reply ended.");
    }
  },
});
await listStored();
const devices = await listDevices().catch((error) => complain(worded(error)) ?? []);
say("#devices", devices.map((it) => (it.status === "ready" ? `${placed(it)} is ready.` : `${it.id} is not ready: ${it.problem.why}.`)).join("\n"));
