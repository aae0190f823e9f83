// Chromium, and a server on loopback that has the package, some folders, and a small Hub.
import { execFileSync } from "node:child_process";
import { copyFileSync, createReadStream, existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { extname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const CRATES = fileURLToPath(new URL("../..", import.meta.url));
export const MODELS = join(CRATES, "engine/tests/models/fixtures");
export const LIBRARY = join(CRATES, "surefoot/tests/library/fixtures");
const TYPES = { ".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".wasm": "application/wasm" };

export const json = (path) => JSON.parse(readFileSync(path, "utf8"));

export function scratch() {
  const folder = mkdtempSync(join(tmpdir(), "surefoot-"));
  process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

/** A fixture with a token for each character, and none that ends a reply. */
export function withText(name, changes = {}) {
  const folder = scratch();
  copyFileSync(join(MODELS, name, "model.safetensors"), join(folder, "model.safetensors"));
  for (const file of ["tokenizer.json", "tokenizer_config.json"]) copyFileSync(join(LIBRARY, file), join(folder, file));
  const config = { ...json(join(MODELS, name, "config.json")), eos_token_id: null, ...changes };
  writeFileSync(join(folder, "config.json"), JSON.stringify(config));
  return folder;
}

/**
 * Each of `folders` is at /NAME/, and is the Hub's repository test/NAME. `server.cut` ends a file halfway.
 * `server.trouble` is a status to answer with, or "hang". Other origins may read the files, but not their ETags.
 * With `relaxed: false`, the package's worker is told that the browser has no relaxed SIMD.
 */
export async function serve(folders, { relaxed = true } = {}) {
  const roots = { package: join(CRATES, "web/package"), ...folders };
  const server = createServer((request, response) => {
    const path = decodeURIComponent(new URL(request.url, "http://localhost").pathname);
    response.setHeader("access-control-allow-origin", "*");
    if (server.trouble && !path.startsWith("/package/")) return server.trouble === "hang" || response.writeHead(server.trouble).end();
    const [, listed] = /^\/api\/models\/test\/(\w+)\/revision\/main$/.exec(path) ?? [];
    if (roots[listed]) {
      const siblings = readdirSync(roots[listed], { recursive: true }).map((rfilename) => ({ rfilename }));
      return response.end(JSON.stringify({ sha: "c0ffee", siblings }));
    }
    if (path === "/" || path.startsWith("/page")) return response.setHeader("content-type", "text/html").end("<title>Tests</title>");
    const [, root, ...rest] = path.replace(/^\/test(\/\w+)\/resolve\/c0ffee/, "$1").split("/");
    const file = roots[root] && join(roots[root], ...rest);
    if (!file || !existsSync(file) || rest.includes("..")) return response.writeHead(404).end();
    if (!relaxed && path === "/package/worker.js") {
      return response.setHeader("content-type", TYPES[".js"]).end(`WebAssembly.validate = () => false;${readFileSync(file)}`);
    }
    const { size, mtimeMs } = statSync(file);
    response.writeHead(200, { "content-length": size, etag: `"${mtimeMs}"`, "content-type": TYPES[extname(file)] ?? "application/octet-stream" });
    if (request.method === "HEAD") return response.end();
    server.fetched.push(rest.at(-1));
    if (server.cut !== rest.at(-1)) return createReadStream(file).pipe(response);
    return response.write(readFileSync(file).subarray(0, size / 2), () => setTimeout(() => response.destroy(), 100));
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return Object.assign(server.unref(), { fetched: [], url: `http://127.0.0.1:${server.address().port}` });
}

/** A page at `url` in a new profile. It fails the tests if it throws, or asks anything of another host. */
export async function browse(url, { webgpu = true } = {}) {
  const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const args = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"];
  args.push(webgpu ? "--enable-unsafe-webgpu" : "--disable-features=WebGPU");
  const browser = await chromium.launchPersistentContext(scratch(), { executablePath, args, viewport: { width: 1100, height: 680 } });
  const page = await browser.newPage();
  page.on("pageerror", (error) => {
    console.error(error);
    process.exitCode = 1;
  });
  await page.goto(url);
  /** Calls `work` in the page with the package and `values`. */
  const run = (work, ...values) =>
    page.evaluate(`import("/package/index.js").then((surefoot) => (${work})(surefoot, ...${JSON.stringify(values)}))`);
  return { page, run, close: () => browser.close() };
}

/** The mean KL divergence of rows of logits from the float32 rows in `bytes`. */
export function divergence(rows, bytes) {
  const expected = new Float32Array(new Uint8Array(bytes).buffer);
  const logs = (row) => {
    const most = row.reduce((a, b) => Math.max(a, b));
    const total = Math.log(row.reduce((sum, logit) => sum + Math.exp(logit - most), 0));
    return Array.from(row, (logit) => logit - most - total);
  };
  const each = rows.map((row, at) => {
    const [p, q] = [logs(expected.subarray(at * row.length, (at + 1) * row.length)), logs(row)];
    return p.reduce((sum, log, id) => sum + Math.exp(log) * (log - q[id]), 0);
  });
  return each.reduce((a, b) => a + b) / rows.length;
}
