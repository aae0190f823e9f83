// Finds the files that a model needs, on the Hub or under a URL.
/** @import { Downloads } from "./download.js" */
import { failure } from "./errors.js";

/** @typedef {Map<string, Blob>} Files */
/** @typedef {(name: string, optional: boolean) => Promise<Blob | undefined>} Getter */

export const HUB = "https://huggingface.co";
const INDEX = "model.safetensors.index.json";
const SINGLE = "model.safetensors";
const SETTINGS = [
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "generation_config.json",
  "chat_template.jinja",
  "chat_template.json",
  "additional_chat_templates/default.jinja",
  "additional_chat_templates/tool_use.jinja",
  "adapter_config.json",
  "modules.json",
  "config_sentence_transformers.json",
];
/** Where there is no tokenizer.json, the tokenizer's class decides which of these is read. */
const VOCABULARIES = [
  "tekken.json",
  "tokenizer.model",
  "tiktoken.model",
  "vocab.json",
  "merges.txt",
  "vocab.txt",
  "sentencepiece.bpe.model",
  "spiece.model",
];
/** Older releases of sentence-transformers named the first module's settings after its family. */
const FAMILIES = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/** Vision projectors, importance matrices and draft heads lie beside GGUF models without being one. */
const SIDE_FILES = [/mmproj[^/]*$|(^|\/)imatrix[^/]*$|\.imatrix\.gguf$/i, /(^|\/)(mtp|dflash|dspark|eagle3)-[^/]*$/];
/** A name with no tag means the first of these that the repository has. */
const USUAL_TAGS = ["Q4_K_M", "Q8_0"];
export const PART = /-\d{5}-of-(\d{5})\.gguf$/;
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
  [...new Set(names)].map(String).filter((name) => name.split("/").every((part) => /^[\w-][\w. -]*$/.test(part))).slice(0, MOST_FILES);

/** @param {Getter} get @returns {Promise<Files>} */
async function folder(get) {
  /** @type {Files} */
  const files = new Map();
  const add = async (/** @type {string} */ name, optional = true) => {
    const blob = await get(name, optional);
    if (blob) files.set(name, blob);
    return blob;
  };
  const addAll = (/** @type {string[]} */ names) => Promise.all(names.map((name) => add(name)));
  const config = await parsed(await add("config.json", false));
  await addAll(SETTINGS);
  const versions = (await parsed(files.get("tokenizer_config.json")))?.fast_tokenizer_files;
  await addAll(["tokenizer.json", ...inside(Array.isArray(versions) ? versions : [])]);
  if (!files.has("tokenizer.json")) await addAll(VOCABULARIES);
  const modules = await parsed(files.get("modules.json"));
  for (const family of modules ? FAMILIES : []) {
    if (await add(`sentence_${family}_config.json`)) break;
  }
  for (const path of inside(Array.isArray(modules) ? modules.map((module) => module?.path ?? "") : [])) {
    await addAll([`${path}/config.json`, `${path}/${SINGLE}`]);
  }
  if (files.has("adapter_config.json")) await add("adapter_model.safetensors", false);
  // As in transformers: what the config names, or else the one file, or else the shards.
  const [named] = inside([String(config?.transformers_weights ?? "").replace(/^\.\//, "")]);
  if (!named && (await add(SINGLE))) return files;
  const first = named ? await add(named, false) : ((await add(INDEX)) ?? (await add(SINGLE, false)));
  const index = (named ?? INDEX).endsWith(".json") && (await parsed(first));
  for (const name of inside(Object.values(index?.weight_map ?? {}))) await add(name, false);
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
  const name = pathname.split("/").pop() ?? "";
  const isGguf = name !== "" && !name.endsWith(".safetensors");
  /** @type {Getter} */
  const get = (name, optional) => downloads.get(new URL(`./${name}${search}`, address).href, { optional, isGguf });
  return isGguf ? gguf(name, get) : folder(get);
}

/** @param {string} id @param {string} hub @param {Downloads} downloads */
export async function fromHub(id, hub, downloads) {
  const refuse = (/** @type {string} */ why, /** @type {string} */ fix) => failure("Model", `cannot load ${id}`, why, fix);
  const [, repository, early, revision = "main", tag = early] = /^([\w-][\w.-]*\/[\w-][\w.-]*)(?::([\w.-]+))?(?:@([^:]+)(?::([\w.-]+))?)?$/.exec(id) ?? [];
  if (!repository) throw refuse("that is not owner/name", "Give a Hugging Face id, or a URL that starts with http, / or ./.");
  const base = hub.replace(/\/$/, "");
  const listing = await parsed(await downloads.get(`${base}/api/models/${repository}/revision/${encodeURIComponent(revision)}`, { isList: true }));
  if (typeof listing?.sha !== "string" || !Array.isArray(listing.siblings)) {
    throw refuse("the Hub's answer is not a list of files", "Check the hub option.");
  }
  /** @type {string[]} */
  const names = listing.siblings.map((/** @type {{ rfilename: unknown }} */ file) => String(file.rfilename));
  const address = (/** @type {string} */ name) =>
    `${base}/${repository}/resolve/${[listing.sha, ...name.split("/")].map(encodeURIComponent).join("/")}`;
  const weights = names.filter((name) => /^model[^/]*\.safetensors$/.test(name));
  const isKept = (await Promise.all(weights.map((name) => downloads.store?.match(address(name))))).some(Boolean);
  /** @type {Getter} */
  const get = async (name, optional) => {
    if (optional && !names.includes(name)) return undefined;
    return downloads.get(address(name), { isFixed: true }).catch((error) => {
      if (!optional || !isKept || !error.what?.startsWith("cannot download")) throw error;
      const what = `${id} is used as it is kept, without ${name}`;
      downloads.settings.warn({ what, why: error.why, fix: "Load it once more while the Hub can be reached." });
      return undefined;
    });
  };
  if (!tag && names.some((name) => name.endsWith(".safetensors"))) return folder(get);
  const models = names.filter((name) => /\.gguf$/i.test(name) && !SIDE_FILES.some((side) => side.test(name)) && !/-(?!00001)\d{5}-of-/.test(name));
  const stem = (/** @type {string} */ name) => `-${name.replace(PART, "").replace(/\.gguf$/i, "").replace(/[./]/g, "-")}`.toLowerCase();
  const tagged = (/** @type {string} */ tag) => models.filter((name) => stem(name).endsWith(stem(tag)));
  const chosen = tag ? tagged(tag) : (USUAL_TAGS.map(tagged).find((found) => found.length > 0) ?? models);
  // Some repositories have a model both whole and in parts.
  if (new Set(chosen.map(stem)).size === 1 && chosen[0]) {
    if (!tag && models.length > 1) {
      const fix = `Name another as ${repository}:CHOICE.`;
      downloads.settings.warn({ what: `${chosen[0]} is taken`, why: `${id} names no quantization`, fix });
    }
    return gguf(chosen[0], get);
  }
  if (models.length === 0) throw refuse("it has no safetensors and no GGUF file", "Use a repository that has either.");
  throw refuse(`${chosen.length} of its files match (${models.join(", ")})`, `Name one, as in ${repository}:Q4_K_M.`);
}
