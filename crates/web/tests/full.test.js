// The package as others get it: packed and bundled by Vite, and the Rust crate built for a browser.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { copyFileSync, cpSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { browse, CRATES, LIBRARY, scratch, serve } from "./rig.js";

const sh = (cwd, program, ...words) => execFileSync(program, words, { cwd, encoding: "utf8" }).trim();

async function title(t, url) {
  const { page, close } = await browse(url);
  t.after(close);
  await page.waitForFunction(() => document.title !== "", null, { timeout: 90_000 });
  return page.title();
}

test("a new Vite project type-checks, and runs in development and when built", async (t) => {
  const app = scratch();
  const packed = sh(app, "npm", "pack", "--silent", join(CRATES, "web/package"));
  writeFileSync(join(app, "package.json"), '{"private": true, "type": "module"}');
  sh(app, "npm", "install", "--silent", `./${packed}`, "vite");
  cpSync(join(LIBRARY, "embedding/bert_mean"), join(app, "public/model"), { recursive: true });
  writeFileSync(join(app, "index.html"), '<script type="module" src="main.ts"></script>');
  writeFileSync(
    join(app, "main.ts"),
    `import { load } from "surefoot";
    const model = await load("/model/", { device: "webgpu" });
    const vectors: Float32Array[] = await model.embed(["a", "b"]);
    document.title = \`\${vectors.length} on \${model.device.id}\`;`,
  );
  sh(app, join(CRATES, "web/node_modules/.bin/tsc"), "--noEmit", "--strict", "--module", "esnext", "main.ts");
  const vite = await import(pathToFileURL(join(app, "node_modules/vite/dist/node/index.js")));
  const settings = { root: app, logLevel: "error", server: { host: "127.0.0.1", port: 0 }, preview: { port: 0 } };
  await vite.build(settings);
  for (const server of [await (await vite.createServer(settings)).listen(), await vite.preview(settings)]) {
    t.after(() => server.close());
    assert.equal(await title(t, server.resolvedUrls.local[0]), "2 on webgpu");
  }
});

test("a Rust crate opens WebGPU and multiplies two tensors", async (t) => {
  const app = scratch();
  mkdirSync(join(app, "src"));
  copyFileSync(join(CRATES, "../Cargo.lock"), join(app, "Cargo.lock"));
  writeFileSync(
    join(app, "Cargo.toml"),
    `package = { name = "app", edition = "2024" }
    lib.crate-type = ["cdylib"]
    profile.web.inherits = "dev"
    profile.web.debug = false
    [dependencies]
    surefoot = { path = ${JSON.stringify(join(CRATES, "surefoot"))}, default-features = false, features = ["wgpu"] }
    wasm-bindgen = "0.2"
    wasm-bindgen-futures = "0.4"`,
  );
  writeFileSync(
    join(app, "src/lib.rs"),
    `#[wasm_bindgen::prelude::wasm_bindgen]
    pub async fn multiply() -> Result<String, wasm_bindgen::JsError> {
        let device = surefoot::Device::open_async("webgpu").await?;
        let a = device.upload(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?;
        let product = a.matmul(&a.transpose(0, 1)?)?.add(0.5)?;
        Ok(format!("{:?} on {}", product.to_vec_async::<f32>().await?, device.id()))
    }`,
  );
  sh(app, process.env.XTASK, "web-bind", join(app, "Cargo.toml"), "app", app);
  const script = 'import start, { multiply } from "./app.js"; await start(); document.title = await multiply();';
  writeFileSync(join(app, "index.html"), `<script type="module">${script}</script>`);
  assert.equal(await title(t, `${(await serve({ app })).url}/app/index.html`), "[14.5, 32.5, 32.5, 77.5] on webgpu");
});
