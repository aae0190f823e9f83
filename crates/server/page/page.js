// The chat page. All that comes from the server, a model's words included, is set as text and never as markup.

/** A fast device writes tokens far more often than a page can be laid out. */
const DRAW_MILLISECONDS = 40;

const byId = (id) => document.getElementById(id);

/** The turns so far, as the API takes them. */
let messages = [];
/** What the server lists of each model that can chat. */
let models = [];
/** Stops the reply in progress, if there is one. */
let replying = null;
let key = "";

function size(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`;
}

function complain(text) {
  byId("problem").textContent = text;
}

/** Fetches from the server, and throws its own words if it refuses. */
async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that surefoot serve is still running.");
  });
  byId("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key").focus();
    throw new Error(key ? "The server does not accept this key." : "This server needs its API key.");
  }
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answers with status ${response.status}.`);
}

/** The JSON of each server-sent event, up to the one that ends the stream. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function showDevice() {
  const model = models.find(({ id }) => id === byId("model").value);
  const passedOver = (model?.passed_over ?? []).map(({ problem }) => `${problem.what}: ${problem.why}. ${problem.fix}`);
  byId("passed-over").textContent = passedOver.join("\n");
  if (!model?.loaded) {
    byId("device").textContent = model ? "This model loads with the first message." : "";
    return;
  }
  const { device, placement, memory, context } = model;
  const isSplit = placement.length > 1;
  const facts = [
    isSplit
      ? placement.map(({ id, memory }) => `${id} ${size(memory)}`).join(" + ")
      : `${device.id} (${device.name}, ${device.kernels})`,
    `weights ${size(memory.weights)}`,
    `cache ${size(memory.cache)}`,
    !isSplit && memory.total && `${size(memory.free)} of ${size(memory.total)} free`,
    `context ${context}`,
  ];
  byId("device").textContent = facts.filter(Boolean).join(" · ");
}

async function listModels() {
  const chosen = byId("model").value;
  const { data } = await (await call("v1/models")).json();
  models = data.filter(({ task }) => task === "generate");
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  byId("model").hidden = byId("compose").hidden = models.length === 0;
  showDevice();
  if (models.length === 0) throw new Error("This server has no model that chats.");
}

async function start() {
  complain("");
  await listModels().catch((error) => complain(error.message));
  byId("message").focus();
}

/** Shows a reply as far as it has come, and keeps its end in view unless the reader has scrolled up. */
function draw(reply) {
  const [turns, part] = [byId("turns"), (selector) => reply.element.querySelector(selector)];
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  // Appending leaves alone what the reader has selected.
  const extend = (element, text) => {
    if (text.length > element.textContent.length) element.append(text.slice(element.textContent.length));
  };
  extend(part(".thinking p"), reply.thinking);
  extend(part(".text"), reply.content);
  part(".thinking").hidden = !reply.thinking;
  part(".speed").textContent = reply.facts.filter(Boolean).join(" · ") || "…";
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function request(question) {
  const [system, temperature] = [byId("system").value, byId("temperature").value];
  return JSON.stringify({
    model: byId("model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages, question],
    ...(temperature && { temperature: Number(temperature) }),
    stream: true,
    stream_options: { include_usage: true },
  });
}

/** Fills `reply` as the server writes it. */
async function stream(question, reply, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body: request(question), signal });
  for await (const { choices, timings, placement, usage } of events(response)) {
    const { delta, finish_reason: reason } = choices[0] ?? {};
    reply.thinking += delta?.reasoning_content ?? "";
    reply.content += delta?.content ?? "";
    if (reason) {
      const rate = timings.decode && `${timings.decode.toFixed(1)} tokens a second`;
      const devices = placement.map(({ id }) => id).join("+");
      reply.facts.push(rate, devices, reason === "length" && "cut short: the context is full");
    }
    if (usage) reply.facts.unshift(`${usage.completion_tokens} tokens`);
  }
}

function setReplying(controller) {
  replying = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("turns").ariaBusy = String(Boolean(controller));
}

async function send() {
  const question = { role: "user", content: byId("message").value };
  if (replying || !question.content.trim()) return;
  const [conversation, controller] = [messages, new AbortController()];
  const asked = Object.assign(document.createElement("article"), { className: "user", ariaLabel: "You" });
  asked.append(Object.assign(document.createElement("p"), { textContent: question.content, dir: "auto" }));
  const element = byId("reply").content.firstElementChild.cloneNode(true);
  const reply = { element, thinking: "", content: "", facts: [] };
  byId("turns").append(asked, element);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  byId("message").value = "";
  complain("");
  setReplying(controller);

  const drawing = setInterval(draw, DRAW_MILLISECONDS, reply);
  const failure = await stream(question, reply, controller.signal).catch((error) => error);
  clearInterval(drawing);
  if (failure) reply.facts = [controller.signal.aborted ? "stopped" : "broken off"];
  draw(reply);
  if (failure && !controller.signal.aborted) complain(failure.message);
  if (reply.content || !failure) {
    conversation.push(question, { role: "assistant", content: reply.content });
  } else if (conversation === messages) {
    // Nothing came of it, so the message goes back to where it can be changed or sent again.
    asked.remove();
    element.remove();
    byId("message").value = [question.content, byId("message").value].filter(Boolean).join("\n");
  }
  setReplying(null);
  byId("message").focus();
  // The memory in use has changed, and the model may have been loaded only now.
  if (!failure) await listModels().catch((error) => complain(error.message));
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("compose", send);
onSubmit("unlock", () => {
  key = byId("key").value.trim();
  start();
});
byId("message").addEventListener("keydown", (event) => {
  // With an input method, Enter picks a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("compose").requestSubmit();
});
byId("temperature").addEventListener("invalid", ({ target }) => {
  target.closest("details").open = true;
});
byId("stop").addEventListener("click", () => replying?.abort());
byId("model").addEventListener("change", showDevice);
byId("clear").addEventListener("click", () => {
  replying?.abort();
  messages = [];
  byId("turns").replaceChildren();
  complain("");
  byId("message").focus();
});
start();
