#!/usr/bin/env node
// Times wllama's decode on one thread in Chromium, as `crates/web/tests/command.js bench` times Surefoot's.
//
//   npm install --prefix DIR @wllama/wllama
//   wllama.mjs DIR MODEL.gguf
import { basename, dirname, join, resolve } from "node:path";
import { browse, serve } from "../crates/web/tests/rig.js";

const [prefix, path] = process.argv.slice(2);
const folders = { wllama: resolve(join(prefix, "node_modules/@wllama/wllama/esm")), model: resolve(dirname(path)) };
const { run, close } = await browse((await serve(folders)).url, { webgpu: false });

const rates = await run(async (_, file) => {
  const { Wllama } = await import("/wllama/index.js");
  const wllama = new Wllama({ default: `${location.origin}/wllama/wasm/wllama.wasm` });
  await wllama.loadModel([await (await fetch(`/model/${file}`)).blob()], { n_threads: 1, n_gpu_layers: 0 });
  const rates = [];
  for (let round = 0; round < 4; round++) {
    const { timings } = await wllama.createCompletion({ prompt: "1, 2, 3, 4, 5,", max_tokens: 128, temperature: 0 });
    rates.push(timings.predicted_per_second);
  }
  return rates;
}, basename(path)).finally(close);
console.log(JSON.stringify({ decode: rates.slice(1).sort((a, b) => a - b)[1] }));
