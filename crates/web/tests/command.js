#!/usr/bin/env node
// Stands for `surefoot` in the scripts of bench/, and does the work in Chromium. MODEL is a folder or a GGUF file.
//
//   command.js logits MODEL --device D --tokens 1,2,3 --output F.npy [--step N]
//   command.js embed MODEL --device D --json TEXT...
//   command.js bench MODEL --device D [--decode 128]
//
// SUREFOOT_CPU_KERNELS=simd128 takes the module for browsers without relaxed SIMD.
import { writeFileSync } from "node:fs";
import { basename, dirname, resolve } from "node:path";
import { parseArgs } from "node:util";
import { browse, serve } from "./rig.js";

const names = ["device", "tokens", "output", "step", "decode"];
const options = { json: { type: "boolean" }, ...Object.fromEntries(names.map((name) => [name, { type: "string" }])) };
const { values: flags, positionals } = parseArgs({ options, allowPositionals: true });
const [command, path, ...texts] = positionals;
const file = path.endsWith(".gguf") ? basename(path) : "";
const relaxed = process.env.SUREFOOT_CPU_KERNELS !== "simd128";
const { run, close } = await browse((await serve({ model: resolve(file ? dirname(path) : path) }, { relaxed })).url);

const result = await run(
  async ({ load }, command, source, flags, texts) => {
    const model = await load(source, { device: flags.device, onWarning() {} });
    if (command === "embed") return { embeddings: (await model.embed(texts, { truncate: true })).map((it) => [...it]) };
    if (command === "logits") {
      const rows = await model.logits(flags.tokens.split(",").map(Number), { step: flags.step && Number(flags.step) });
      const blob = new Blob(rows);
      const text = await new Promise((done) => Object.assign(new FileReader(), { onload: (it) => done(it.target.result) }).readAsDataURL(blob));
      return { shape: [rows.length, rows[0].length], base64: text.slice(text.indexOf(",") + 1) };
    }
    const rates = [];
    for (let round = 0; round < 4 && flags.decode !== "0"; round++) {
      const generation = model.generate("1, 2, 3, 4, 5,", { maxTokens: Number(flags.decode ?? 128), temperature: 0 });
      await generation.reply();
      rates.push(generation.tokensPerSecond);
    }
    return { decode: rates.slice(1).sort((a, b) => a - b)[1] ?? null, wasm_bytes: model.wasmBytes, device: model.device };
  },
  command,
  `/model/${file}`,
  flags,
  texts,
).finally(close);

if (command === "logits") {
  const header = `${`{'descr': '<f4', 'fortran_order': False, 'shape': (${result.shape})}`.padEnd(117)}\n`;
  writeFileSync(flags.output, Buffer.concat([Buffer.from(`\x93NUMPY\x01\0\x76\0${header}`, "latin1"), Buffer.from(result.base64, "base64")]));
} else console.log(JSON.stringify(result));
