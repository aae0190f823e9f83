// The models among the downloads that are kept. Only their addresses tell which files belong together.
/** @import * as api from "./index.d.ts" */
import { CACHE } from "./download.js";
import { HUB, PART } from "./sources.js";

export async function clearCache() {
  await globalThis.caches?.delete(CACHE);
}

/** Each revision of a repository whose list of files is kept, by the address of its folder. @param {Cache} store @param {string[]} urls @param {string} hub */
async function revisions(store, urls, hub) {
  const [base, found] = [new URL(hub, location.href).href.replace(/\/$/, ""), new Map()];
  for (const url of urls.filter((url) => url.startsWith(`${base}/api/models/`))) {
    const [repository, revision = ""] = url.slice(`${base}/api/models/`.length).split("/revision/");
    const listing = await (await store.match(url))?.json().catch(() => undefined);
    const name = revision === "main" ? repository : `${repository}@${decodeURIComponent(revision)}`;
    found.set(`${base}/${repository}/resolve/${listing?.sha}/`, name);
  }
  return /** @type {Map<string, string>} */ (found);
}

/** @type {typeof api.storedModels} */
export async function storedModels({ hub = HUB } = {}) {
  const store = await globalThis.caches?.open(CACHE).catch(() => undefined);
  if (!store) return [];
  const urls = (await store.keys()).map(({ url }) => url);
  const names = await revisions(store, urls, hub);
  const pathOf = (/** @type {string} */ url) => url.split("?")[0];
  const folders = urls.map(pathOf).filter((path) => path.endsWith("/config.json")).map((path) => path.replace(/[^/]*$/, ""));
  const isLoose = (/** @type {string} */ path) => /\.gguf$/i.test(path) || !folders.some((folder) => path.startsWith(folder));

  /** The files of each source. @type {Map<string, string[]>} */
  const groups = new Map();
  for (const url of urls.filter((url) => !/\/api\/models\/.*\/revision\//.test(url))) {
    const [path, query] = [pathOf(url), url.slice(pathOf(url).length)];
    const [root, name] = [...names].find(([root]) => path.startsWith(root)) ?? [];
    const file = path.replace(PART, "-00001-of-$1.gguf");
    const tag = decodeURIComponent(file.slice(file.lastIndexOf("/") + 1)).replace(PART, "").replace(/\.gguf$/i, "");
    // Not that of one of its modules.
    const folder = folders.filter((folder) => path.startsWith(folder)).sort()[0];
    const source = root ? `${name}${isLoose(path) ? `:${tag}` : ""}` : `${isLoose(path) ? file : folder}${query}`;
    groups.set(source, [...(groups.get(source) ?? []), url]);
  }
  const sized = async (/** @type {string} */ url) => (await (await store.match(url))?.blob())?.size ?? 0;
  const models = [...groups].map(async ([source, files]) => ({
    source,
    bytes: (await Promise.all(files.map(sized))).reduce((sum, bytes) => sum + bytes),
    remove: async () => void (await Promise.all(files.map((url) => store.delete(url)))),
  }));
  return Promise.all(models);
}
