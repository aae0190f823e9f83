// The package, on tiny models.
import assert from "node:assert/strict";
import { readFileSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { gzipSync } from "node:zlib";
import { browse, CRATES, divergence, json, LIBRARY, MODELS, serve, withText } from "./rig.js";

const tiny = withText("llama_3", { max_position_embeddings: 32768 });
const folders = Object.fromEntries(["gpt2", "gemma3", "blocks", "qwen3_5_moe"].map((name) => [name, join(MODELS, name)]));
Object.assign(folders, { tiny, bert: join(LIBRARY, "embedding/bert_dense") });
const [server, plainServer] = [await serve(folders), await serve(folders, { relaxed: false })];
const [modern, plain] = [await browse(server.url), await browse(plainServer.url)];
const { page, run } = modern;
after(modern.close);
after(plain.close);

test("each module is under 2 MB gzipped, and only one needs relaxed SIMD", (t) => {
  for (const name of ["plain", "relaxed"]) {
    const bytes = readFileSync(join(CRATES, `web/package/wasm/${name}/surefoot_web_bg.wasm`));
    const size = gzipSync(bytes).length;
    t.diagnostic(`${name}: ${size} bytes`);
    assert.ok(size < 2e6);
    // The compiler lists what it was allowed to use, in the section target_features.
    assert.equal(bytes.includes("+\x0crelaxed-simd"), name === "relaxed");
  }
});

test("a browser fetches only the module that it runs", async () => {
  for (const [{ run }, { fetched }] of [[modern, server], [plain, plainServer]]) {
    await run(async ({ load }) => (await load("/tiny/", { device: "cpu" })).free());
    assert.equal(fetched.filter((name) => name.endsWith(".wasm")).length, 1);
  }
});

for (const [device, kernels, { run }] of [["cpu", "relaxed_simd", modern], ["cpu", "simd128", plain], ["webgpu", "baseline", modern]]) {
  test(`logits on ${device} (${kernels}) are those of transformers`, async (t) => {
    const tokens = json(join(MODELS, "tokens.json"));
    const models = [["gemma3", "/gemma3/", 1e-3], ["gpt2", "/gpt2/", 1e-4], ["blocks", "/blocks/model.gguf", 7e-3]];
    // A hybrid with experts.
    models.push(["qwen3_5_moe", "/qwen3_5_moe/", 2e-3]);
    // A software adapter takes seconds to compile each kernel, so the rest are left to the full tests.
    const isBrief = device === "webgpu" && process.env.npm_lifecycle_event !== "test-full";
    for (const [name, source, bound] of isBrief ? models.slice(0, 1) : models) {
      const results = await run(
        async ({ load }, source, device, tokens) => {
          const model = await load(source, { device, tokenizer: false });
          const ways = [await model.logits(tokens), await model.logits(tokens.slice(0, 20), { step: 1 })];
          model.free();
          return ways.map((rows) => rows.map((row) => [...row]));
        },
        source,
        device,
        tokens,
      );
      const found = results.map((rows) => divergence(rows, readFileSync(join(MODELS, name, "logits.f32"))));
      t.diagnostic(`${name}: ${found.map((it) => it.toExponential(1))}`);
      assert.ok(found.every((it) => it < bound), `${name}: ${found}`);
    }
  });

  test(`vectors on ${device} (${kernels}) are those of sentence-transformers`, async () => {
    const expected = json(join(LIBRARY, "embedding/expected.json"));
    const [vectors, warnings, refusal] = await run(
      async ({ load }, device, texts) => {
        const model = await load("test/bert", { device, hub: location.origin, onWarning() {} });
        const vectors = await model.embed(texts, { truncate: true });
        return [vectors.map((it) => [...it]), model.warnings, await model.embed(texts).catch((error) => error.kind)];
      },
      device,
      expected.texts,
    );
    assert.equal(vectors.length, expected.texts.length);
    expected.bert_dense.vectors.forEach((wanted, row) => {
      assert.ok(Math.hypot(...wanted.map((it, at) => it - vectors[row][at])) < 5e-3 * Math.hypot(...wanted));
    });
    assert.match(warnings.at(-1).what, /of the texts were cut/);
    assert.equal(refusal, "ContextLength");
  });

  test(`a reply on ${device} (${kernels}) streams, stops when it is aborted, and ends when the model is freed`, async () => {
    const found = await run(async ({ load }, device) => {
      const model = await load("/tiny/", { device });
      const messages = [{ role: "user", content: "hi" }];
      const [pieces, stopper] = [[], new AbortController()];
      const generation = model.chat(messages, { maxTokens: 12, temperature: 0 });
      for await (const piece of generation) pieces.push(piece);
      const aborted = await (async () => {
        for await (const _ of model.chat(messages, { signal: stopper.signal })) stopper.abort();
      })().catch((error) => error.name);
      const again = await model.generate("<s>u:hi\n<s>a:", { maxTokens: 12, temperature: 0 }).reply();
      const begun = [...messages, { role: "assistant", content: "ab" }];
      const continued = await model.chat(begun, { continueReply: true, maxTokens: 4, temperature: 0 }).reply();
      const stop = continued.text.slice(0, 1);
      const stopped = await model.generate("<s>u:hi\n<s>a:ab", { stop: [stop], maxTokens: 4, temperature: 0 }).reply();
      const mistakes = [{ max_tokens: 1 }, { topP: 2 }].map((it) => model.generate("a", it).reply().catch((error) => error.message));
      const pictures = [{ images: ["AAAA"] }, { content: [{ type: "image_url" }] }].map((it) => [{ ...messages[0], ...it }]);
      mistakes.push(...pictures.map((it) => model.chat(it).reply().catch((error) => error.what)));
      const [refusals, endless] = [await Promise.all(mistakes), model.generate("a").reply()];
      model.free();
      const freed = await endless.catch((error) => error.why);
      return { pieces, reply: await generation.reply(), rate: generation.tokensPerSecond, aborted, again, continued, stopped, refusals, freed, device: model.device };
    }, device);
    assert.deepEqual([found.device.id, found.device.kernels], [device, kernels]);
    assert.ok(found.pieces.length > 3 && found.rate > 0);
    assert.deepEqual([found.pieces.join(""), found.again.text, found.reply.finishReason], [found.reply.text, found.reply.text, "length"]);
    assert.deepEqual([found.stopped.promptTokens, found.stopped.stopString], [found.continued.promptTokens, found.continued.text[0]]);
    assert.deepEqual([found.aborted, found.freed], ["AbortError", "it was freed"]);
    assert.match(found.refusals.join(), /unknown field `max_tokens`.*top-p is out of range.*(,cannot use an image){2}$/);
  });
}

const choices = async ({ listDevices, load }) => {
  const auto = await load("/tiny/", { onWarning() {} });
  const strict = ["webgpu", "gpu"].map((device) => load("/tiny/", { device }).then((it) => it.device.kind, (error) => ({ ...error })));
  return [await listDevices(), auto.device.id, auto.warnings, ...(await Promise.all(strict))];
};

test("a software adapter is labelled, and runs only when it is named", async () => {
  const [listed, auto, warnings, named, gpu] = await run(choices);
  assert.deepEqual(listed.map((it) => [it.id, it.kind]), [["webgpu", "software"], ["cpu", "cpu"]]);
  assert.deepEqual([auto, named, gpu.kind], ["cpu", "software", "Device"]);
  assert.match(warnings[0].why, /software/);
});

test("with WebGPU off, webgpu rejects and auto warns", async (t) => {
  const other = await browse(server.url, { webgpu: false });
  t.after(other.close);
  const [listed, auto, warnings, named] = await other.run(choices);
  assert.deepEqual([listed[0].status, auto, named.kind, named.what], ["unavailable", "cpu", "Device", "cannot use webgpu"]);
  assert.deepEqual(warnings, [{ what: named.what, why: named.why, fix: named.fix }]);
});

test("it works in a worker", async () => {
  const reply = await run(async () => {
    const code = `import { load } from "${location.origin}/package/index.js";
      const model = await load("${location.origin}/tiny/", { device: "webgpu" });
      postMessage(await model.generate("a", { maxTokens: 3 }).reply());`;
    const worker = new Worker(URL.createObjectURL(new Blob([code], { type: "text/javascript" })), { type: "module" });
    return new Promise((resolve, reject) => Object.assign(worker, { onmessage: (it) => resolve(it.data), onerror: reject }));
  });
  assert.equal(reply.tokens.length, 3);
});

test("downloads are kept only when whole, and fetched again when they change", async () => {
  const attempt = async (source) => {
    server.fetched.length = 0;
    const outcome = await run(async ({ load }, source) => {
      const stages = new Set();
      const options = { device: "cpu", hub: location.origin, onProgress: (it) => stages.add(it.stage) };
      return load(source, options).then((it) => it.free() ?? [...stages].join(), (error) => error.message);
    }, source);
    return [outcome, server.fetched.includes("model.safetensors")];
  };
  await run(({ clearCache }) => clearCache());
  for (const source of ["/tiny/", "test/tiny"]) {
    server.cut = "model.safetensors";
    assert.match((await attempt(source))[0], /the connection ended after \d+ of \d+ bytes/);
    server.cut = undefined;
    assert.deepEqual(await attempt(source), ["download,upload", true]);
    assert.equal((await attempt(source))[1], false);
  }
  utimesSync(join(tiny, "model.safetensors"), 1, 1);
  assert.deepEqual(await attempt("/tiny/"), ["download,upload", true]);
  assert.match((await attempt("test/nothing"))[0], /answered 404/);
  assert.match((await attempt("/tiny/config.json"))[0], /that is not a GGUF file/);

  await run(({ clearCache }) => clearCache());
  const session = await page.context().newCDPSession(page);
  await session.send("Storage.overrideQuotaForOrigin", { origin: server.url, quotaSize: 50_000 });
  assert.match((await attempt("/tiny/"))[0], /cannot store .*quota.*clearCache/);
  await session.send("Storage.overrideQuotaForOrigin", { origin: server.url });
});

test("stored models are listed as they are loaded, and removed one by one", async () => {
  const [listed, left] = await run(async ({ clearCache, load, storedModels }) => {
    await clearCache();
    const [hub, options] = [location.origin, { device: "cpu", tokenizer: false, hub: location.origin }];
    for (const source of ["test/tiny", "test/blocks@main:model", "/bert/", "/blocks/model.gguf?v=1"]) {
      (await load(source, source === "/bert/" ? { device: "cpu" } : options)).free();
    }
    const listed = await storedModels({ hub });
    await listed[0].remove();
    await listed[2].remove();
    return [listed, await storedModels({ hub })].map((all) => all.map(({ source, bytes }) => [source.replace(hub, ""), bytes]));
  });
  assert.deepEqual(listed.map(([source]) => source), ["test/tiny", "test/blocks:model", "/bert/", "/blocks/model.gguf?v=1"]);
  assert.equal(listed[1][1], readFileSync(join(MODELS, "blocks/model.gguf")).length);
  assert.deepEqual(left, [listed[1], listed[3]]);
});
