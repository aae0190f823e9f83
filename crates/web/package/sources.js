// Finds the files that a model needs, on the Hub or under a URL.
/** @import { Downloads } from "./download.js" */
import { failure } from "./errors.js";

/** @typedef {Map<string, Blob>} Files */
/** @typedef {(name: string, optional: boolean) => Promise<Blob | undefined>} Getter */

const INDEX = "model.safetensors.index.json";
const SETTINGS = [
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "generation_config.json",
  "chat_template.jinja",
  "chat_template.json",
  "modules.json",
  "sentence_bert_config.json",
  "config_sentence_transformers.json",
  INDEX,
];
const PART = /-\d{5}-of-(\d{5})\.gguf$/;
const MOST_FILES = 200;

/** A damaged file gives nothing here, and the engine says what is wrong with it. @param {Blob | undefined} blob */
async function parsed(blob) {
  try {
    return JSON.parse((await blob?.text()) ?? "");
  } catch {
    return undefined;
  }
}

/** Names from a model's own files must stay in its folder. @param {unknown[]} names */
const inside = (names) =>
  [...new Set(names)].map(String).filter((name) => /^[\w-][\w. -]*$/.test(name)).slice(0, MOST_FILES);

/** @param {Getter} get @returns {Promise<Files>} */
async function folder(get) {
  /** @type {Files} */
  const files = new Map();
  const add = async (/** @type {string} */ name, optional = true) => {
    const blob = await get(name, optional);
    if (blob) files.set(name, blob);
  };
  await add("config.json", false);
  await Promise.all(SETTINGS.map((name) => add(name)));
  const [modules, index] = [await parsed(files.get("modules.json")), await parsed(files.get(INDEX))];
  for (const path of inside(Array.isArray(modules) ? modules.map((module) => module?.path ?? "") : [])) {
    await Promise.all([add(`${path}/config.json`), add(`${path}/model.safetensors`)]);
  }
  for (const name of files.has(INDEX) ? inside(Object.values(index?.weight_map ?? {})) : ["model.safetensors"]) {
    await add(name, false);
  }
  return files;
}

/** A GGUF file, or all the parts of a split one. @param {string} name @param {Getter} get @returns {Promise<Files>} */
async function gguf(name, get) {
  const count = PART.exec(name)?.[1];
  const files = new Map();
  for (let number = 1; number <= Math.min(Number(count ?? 1), MOST_FILES); number++) {
    const part = name.replace(PART, `-${String(number).padStart(5, "0")}-of-${count}.gguf`);
    files.set(part.split("/").pop(), await get(part, false));
  }
  return files;
}

/** @param {string} address @param {Downloads} downloads */
export function fromUrl(address, downloads) {
  const { pathname, search } = new URL(address);
  /** @type {Getter} */
  const get = (name, optional) => downloads.get(new URL(`./${name}${search}`, address).href, { optional });
  const name = pathname.split("/").pop() ?? "";
  return name === "" || name.endsWith(".safetensors") ? folder(get) : gguf(name, get);
}

/** @param {string} id @param {string} hub @param {Downloads} downloads */
export async function fromHub(id, hub, downloads) {
  const refuse = (/** @type {string} */ why, /** @type {string} */ fix) => failure("Model", `cannot load ${id}`, why, fix);
  const [, repository, tag, revision = "main"] = /^([\w-][\w.-]*\/[\w-][\w.-]*)(?::([\w.-]+))?(?:@(.+))?$/.exec(id) ?? [];
  if (!repository) throw refuse("that is not owner/name", "Give a Hugging Face id, or a URL that starts with http, / or ./.");
  const base = hub.replace(/\/$/, "");
  const listing = await parsed(await downloads.get(`${base}/api/models/${repository}/revision/${encodeURIComponent(revision)}`, {}));
  if (typeof listing?.sha !== "string" || !Array.isArray(listing.siblings)) {
    throw refuse("the Hub's answer is not a list of files", "Check the hub option.");
  }
  /** @type {string[]} */
  const names = listing.siblings.map((/** @type {{ rfilename: unknown }} */ file) => String(file.rfilename));
  /** @type {Getter} */
  const get = async (name, optional) => {
    if (optional && !names.includes(name)) return undefined;
    const path = [listing.sha, ...name.split("/")].map(encodeURIComponent).join("/");
    return downloads.get(`${base}/${repository}/resolve/${path}`, { isFixed: true });
  };
  if (!tag && names.some((name) => name.endsWith(".safetensors"))) return folder(get);
  const models = names.filter((name) => /\.gguf$/i.test(name) && !/mmproj|imatrix\./i.test(name) && !/-(?!00001)\d{5}-of-/.test(name));
  const stem = (/** @type {string} */ name) => `-${name.replace(PART, "").replace(/\.gguf$/i, "").replace(/[./]/g, "-")}`.toLowerCase();
  const chosen = models.filter((name) => !tag || stem(name).endsWith(stem(tag)));
  if (chosen.length === 1 && chosen[0]) return gguf(chosen[0], get);
  if (models.length === 0) throw refuse("it has no safetensors and no GGUF file", "Use a repository that has either.");
  throw refuse(`${chosen.length} of its files match (${models.join(", ")})`, `Name one, as in ${repository}:Q4_K_M.`);
}
