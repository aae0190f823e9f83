// What is particular to the demo: choosing and loading models. The rest of its page is tested with the server.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import puppeteer from "puppeteer-core";
import { browse, LIBRARY, serve, withText } from "./rig.js";

const [tiny, short] = [32768, 64].map((context) => withText("llama_3", { max_position_embeddings: context }));
const server = await serve({ tiny, short, thinker: join(LIBRARY, "scripted"), bert: join(LIBRARY, "embedding/bert_dense") });
const xtask = spawn(process.env.XTASK, ["web-serve"]);
const demo = /http\S+/.exec(await once(xtask.stdout, "data"))[0];
after(() => xtask.kill());
after(() => server.closeAllConnections());

/** The demo in a new profile. */
async function visit(t) {
  const { page, close } = await browse(demo);
  t.after(close);
  await page.waitForURL("**/#*");
  const press = (name) => page.getByRole("button", { name, exact: true }).last().click();
  const show = async () => (await page.isVisible("#loader")) || page.click("#choice button");
  const loaded = () => page.waitForSelector("#stage", { state: "hidden" });
  const ask = async (text) => {
    await page.fill("#message", text);
    await page.press("#message", "Enter");
  };
  const settled = () => page.waitForSelector("#stop", { state: "hidden" });
  return {
    ...{ page, press, show, loaded, ask, settled },
    texts: (selector) => page.locator(selector).allTextContents(),
    /** Gives the problem, if there is one. */
    async load(source) {
      await show();
      await page.getByLabel("Mirror").fill(server.url);
      await page.getByLabel("A Hugging Face id").fill(source);
      await page.click("#loader [type=submit]");
      await loaded();
      return page.textContent("#problem");
    },
  };
}

const isInView = (page, selector) =>
  page.locator(selector).last().evaluate((it) => {
    const { left, top, bottom } = it.getBoundingClientRect();
    return [top + 2, bottom - 2].every((y) => it.contains(document.elementFromPoint(left + 2, y)));
  });

test("a Hub id chats with its thinking folded, is named and listed, and the chat survives a reload", async (t) => {
  const { page, load, ask, settled, texts, press, loaded } = await visit(t);
  await ask("Too early");
  assert.deepEqual([await page.textContent("#problem"), await page.inputValue("#message")], ["Load a model first, under Model.", "Too early"]);
  assert.equal(await load("test/thinker"), "");
  assert.equal(await page.textContent("#choice"), "Model: test/thinker");
  assert.match(await page.textContent("#warnings"), /^[^`]*software[^`]*$/);
  await ask("<img src=x onerror=alert(1)>");
  await settled();
  await page.waitForTimeout(300);
  await page.reload();
  await page.waitForSelector(".facts");
  assert.deepEqual(await texts(".question > p, .thinking p"), ["<img src=x onerror=alert(1)>", "Let me see."]);
  assert.match(await page.textContent(".text"), /^I will look, señor/);
  assert.match(await page.textContent(".facts"), /^test\/thinker · cpu \(relaxed_simd\) · \d+ tokens · [\d.]+ tokens a second$/);
  assert.match(await page.textContent("#context"), /^\d+ of 2,048$/);

  await press("Load test/thinker");
  await loaded();
  await page.click("#choice button");
  await press("Delete test/thinker");
  await page.waitForSelector("#stored li", { state: "detached" });
});

test("a wrong address says what is wrong, on a phone's screen, and costs neither the model nor the chat", async (t) => {
  const { page, load, ask, settled, texts } = await visit(t);
  await page.setViewportSize({ width: 390, height: 640 });
  await load("test/short");
  await ask("Kept");
  await settled();
  for (const [source, words] of [
    ["localhost:8000/model.gguf", /does not start with http.*Try http:\/\/localhost:8000\/model.gguf/],
    ["127.0.0.1:8000/model", /does not start with http/],
    ["example.com/model.gguf", /If example.com is a server/],
    ["http://", /names no valid server/],
    ["C:\\models\\a.gguf", /Pick the file/],
    [`${server.url}/page`, /that is a web page/],
    [`${server.url}/page/`, /that is a web page/],
    [`${server.url}/tiny/config.json`, /not a GGUF file/],
    [`${server.url}/tiny/missing.gguf`, /answered 404/],
    ["some words", /not owner\/name/],
    ["test/bert", /cannot chat/],
  ]) {
    const problem = await load(source);
    assert.match(problem, words);
    assert.doesNotMatch(problem, /--|`|\(\)|memory/);
    assert.ok(await isInView(page, "#problem"), source);
  }
  await page.waitForSelector("#stored li >> nth=1");
  assert.deepEqual((await texts("#stored li span")).map((it) => it.split(",")[0]), ["test/short", "test/bert"]);
  assert.deepEqual([await page.textContent("#choice"), await texts(".question > p")], ["Model: test/short", ["Kept"]]);

  await page.click("#choice button");
  await ask("Two\nlines");
  await settled();
  assert.match(await page.locator(".reply .warning").last().textContent(), /^The context of 64 tokens is full.$/);
  await page.getByText("Drop the oldest turns").last().click();
  await page.waitForSelector("section.dropped");
  await settled();
  await page.waitForTimeout(100);
  assert.ok((await texts(".text"))[1] && (await isInView(page, ".facts")));
  await page.click("#menu");
  await page.click("#new");
  assert.deepEqual(await texts("#problem, .reply"), [""]);
});

test("picked files stay the choice when the device changes, and a stop loses no text", async (t) => {
  const { page, press, show, loaded, ask, settled, texts } = await visit(t);
  await page.setInputFiles("#files", readdirSync(tiny).map((file) => join(tiny, file)));
  await loaded();
  await show();
  await page.getByLabel("Device").selectOption("webgpu");
  await page.dblclick("#loader [type=submit]");
  await loaded();
  assert.deepEqual(await texts("#choice, #problem"), ["Model: model.safetensors (picked)", ""]);
  assert.match(await page.textContent("#status"), /^webgpu \(.*software\)/);
  // A software adapter takes seconds over the first token.
  await ask("The question");
  await page.fill("#message", "The next");
  await press("Stop");
  await settled();
  assert.deepEqual([...(await texts(".question > p, .text")), await page.inputValue("#message")], ["The question", "", "The next"]);

  await page.setInputFiles("#attachments", join(LIBRARY, "vision/wide.png"));
  await page.getByText("wide.png is not attached: a model in the browser reads only text").waitFor();
});

test("a stored model loads while its server fails or hangs, and is not fetched again for a hidden ETag", async (t) => {
  const { page, load } = await visit(t);
  t.after(() => Object.assign(server, { trouble: undefined }));
  for (const source of [`${server.url}/tiny/`, "test/tiny"]) {
    server.trouble = undefined;
    await load(source);
    for (const [trouble, words] of [[undefined, source === "test/tiny" ? /^(?!.*stored)/s : /no ETag/], [503, /answered 503/], ["hang", /no answer came/]]) {
      Object.assign(server, { trouble, fetched: [] });
      assert.deepEqual([await load(source), server.fetched], ["", []]);
      assert.match(await page.textContent("#warnings"), words);
    }
  }
});

test("Firefox loads a Hub id, chats, and keeps the chat", async (t) => {
  const executablePath = process.env.FIREFOX ?? execFileSync("which", ["firefox-esr"], { encoding: "utf8" }).trim();
  const firefox = await puppeteer.launch({ browser: "firefox", executablePath });
  t.after(() => firefox.close());
  const page = await firefox.newPage();
  await page.goto(demo);
  await page.waitForFunction(() => location.hash);
  await page.locator("input[type=url]").fill(server.url);
  await page.locator("input[list]").fill("test/thinker");
  await page.click("#loader [type=submit]");
  await page.waitForSelector("#loader", { hidden: true });
  await page.type("#message", "Hello\n");
  await page.waitForSelector(".reply:not([aria-busy])");
  await page.type("#message", "A draft");
  await new Promise((resolve) => setTimeout(resolve, 300));
  await page.reload();
  await page.waitForSelector("#stored li");
  assert.equal(await page.$eval("#message", (it) => it.value), "A draft");
  assert.match(await page.$eval(".reply", (it) => it.textContent), /Let me see.I will look, señor.*test\/thinker · cpu .* 10 tokens/s);
});
