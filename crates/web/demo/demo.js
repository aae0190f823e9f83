/** @import { Message, Model, Problem, Progress, Source } from "../package/index.js" */
import { clearCache, listDevices, load } from "../package/index.js";

/** @template {HTMLElement} T @param {string} id @param {new () => T} kind @returns {T} */
function find(id, kind) {
  const found = document.getElementById(id);
  if (found instanceof kind) return found;
  throw new Error(`the page has no #${id}`);
}

const part = (/** @type {string} */ id) => find(id, HTMLElement);
const [name, files] = [find("model", HTMLInputElement), find("files", HTMLInputElement)];
const [text, send] = [find("text", HTMLTextAreaElement), find("send", HTMLButtonElement)];

/** @type {Model | undefined} */
let model;
/** @type {Message[]} */
let messages = [];
/** Stops the load that is under way. @type {AbortController | undefined} */
let loading;
/** Stops the reply that is under way. @type {AbortController | undefined} */
let replying;

/** Text only ever goes in as text. @param {string} list @param {string} tag @param {string} style @param {string} words */
function append(list, tag, style, words) {
  return part(list).appendChild(Object.assign(document.createElement(tag), { className: style, textContent: words }));
}

/** @param {Problem} problem */
const worded = ({ what, why, fix }) => `${what}: ${why}. ${fix}`;

/** @param {unknown} error */
function report(error) {
  append("notes", "p", "error", error instanceof Error ? error.message : String(error));
}

function refresh() {
  part("load").textContent = loading ? "Cancel" : "Load";
  part("loading").hidden = !loading;
  send.textContent = replying ? "Stop" : "Send";
  send.disabled = text.disabled = !model;
  text.placeholder = model ? "Ask it something" : "Load a model, then ask it something";
}

/** @param {Progress} progress */
function show({ stage, file, done, total }) {
  const size = `${Math.round(done / 1e6)}${total ? ` of ${Math.round(total / 1e6)}` : ""} MB`;
  part("stage").textContent = stage === "download" ? `Downloading ${file}: ${size}` : `Loading: ${size}`;
  if (total) find("bar", HTMLProgressElement).value = done / total;
}

function startAfresh() {
  replying?.abort();
  messages = [];
  part("turns").replaceChildren();
  part("speed").textContent = "";
}

/** @param {Source} source */
async function open(source) {
  startAfresh();
  model?.free();
  [model, loading] = [undefined, new AbortController()];
  const { signal } = loading;
  part("notes").replaceChildren();
  part("stage").textContent = "Starting";
  part("bar").removeAttribute("value");
  refresh();
  try {
    model = await load(source, {
      device: /** @type {"auto"} */ (find("device", HTMLSelectElement).value),
      signal,
      onProgress: show,
      onWarning: (problem) => append("notes", "p", "warning", worded(problem)),
      onDevice({ id, name, kind, kernels }) {
        const gpu = `WebGPU: ${name}${kind === "software" ? " (software)" : ""}`;
        part("status").textContent = `On ${id === "cpu" ? `the CPU (${kernels})` : gpu}`;
      },
    });
  } catch (error) {
    part("status").textContent = "No model is loaded";
    if (!signal.aborted) report(error);
  }
  loading = undefined;
  refresh();
  text.focus();
}

/** @param {Model} model @param {string} content */
async function ask(model, content) {
  const [earlier, turns] = [messages, part("turns")];
  const [question, answer] = [append("turns", "p", "user", content), append("turns", "p", "assistant", "")];
  replying = new AbortController();
  const { signal } = replying;
  text.value = "";
  refresh();
  const generation = model.chat([...earlier, { role: "user", content }], { signal });
  // Once a frame: laying the page out for each token of a fast model would leave no time for clicks.
  let [reply, frame] = ["", 0];
  const paint = () => {
    cancelAnimationFrame(frame);
    frame = 0;
    const isAtEnd = turns.scrollHeight - turns.scrollTop < turns.clientHeight + 120;
    answer.append(reply.slice(answer.textContent?.length));
    if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    if (generation.tokensPerSecond && answer.isConnected) part("speed").textContent = `${generation.tokensPerSecond.toFixed(1)} tokens/s`;
  };
  try {
    for await (const piece of generation) {
      reply += piece;
      frame ||= requestAnimationFrame(paint);
    }
    if ((await generation.reply()).finishReason === "context") report("The context is full. Start a new chat.");
  } catch (error) {
    if (!signal.aborted) report(error);
  }
  paint();
  if (reply) earlier.push({ role: "user", content }, { role: "assistant", content: reply });
  else {
    question.remove();
    answer.remove();
    text.value ||= content;
  }
  replying = undefined;
  refresh();
}

part("choose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (loading) loading.abort();
  else open(name.value.trim());
});
files.addEventListener("change", () => {
  if (!loading && files.files?.length) open([...files.files]);
  files.value = "";
});
part("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (replying) replying.abort();
  else if (model && text.value.trim()) ask(model, text.value);
});
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) send.click();
});
part("clear").addEventListener("click", startAfresh);
part("forget").addEventListener("click", () => clearCache().then(() => append("notes", "p", "warning", "The downloads were deleted."), report));

for (const device of await listDevices().catch((error) => report(error) ?? [])) {
  const label = device.id === "cpu" ? "CPU" : "WebGPU";
  if (device.status === "unavailable") append("devices", "li", "", `${label}: ${device.problem.why}`);
  else append("devices", "li", "", `${label}: ${device.id === "cpu" ? device.kernels : `${device.name} (${device.kind})`}`);
}
