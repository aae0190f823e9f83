/** A fault in three parts. */
export interface Problem {
  what: string;
  why: string;
  fix: string;
}

/** Every failure but an abort, which rejects with the signal's reason. */
export class SurefootError extends Error implements Problem {
  constructor(kind: string, problem: Problem);
  /** `Usage`, `Device`, `OutOfMemory`, `Model`, `Input`, `ContextLength`, `NotFinite`, `Io` or `Internal`. */
  kind: string;
  what: string;
  why: string;
  fix: string;
}

export interface Device {
  id: "webgpu" | "cpu";
  name: string;
  /** A browser does not tell a discrete GPU from an integrated one. */
  kind: "gpu" | "software" | "cpu";
  kernels: string;
}

/** A device that works, or why it does not. */
export type ListedDevice =
  | (Device & { status: "ready"; problem: null })
  | { id: Device["id"]; status: "unavailable"; problem: Problem };

/** WebGPU and the CPU, each tested with a small computation. */
export function listDevices(): Promise<ListedDevice[]>;

/**
 * A Hugging Face id (`owner/name`, `owner/name:Q4_K_M`, `owner/name@REVISION`), the URL of a GGUF file or of a
 * model's folder (which ends in `/`), or files that the user picked.
 */
export type Source = string | URL | File | Iterable<File>;

export interface Progress {
  stage: "download" | "upload";
  /** Bytes. */
  done: number;
  /** Null where the server does not say. */
  total: number | null;
  /** The file that is being downloaded. */
  file?: string;
}

export interface LoadOptions {
  /** `auto` (the default) takes a hardware GPU, or else the CPU with a warning. The others never fall back. */
  device?: "auto" | "gpu" | "webgpu" | "cpu";
  /** The most tokens of a prompt and its reply (by default up to 4,096), or of a text to embed. */
  context?: number;
  /** Quantizes while loading, such as `q8_0`. */
  quant?: string;
  /** False loads a model without one, for `logits` alone. */
  tokenizer?: boolean;
  /** In place of https://huggingface.co. */
  hub?: string;
  /** Whether downloads are kept, and kept ones are used. True by default. */
  cache?: boolean;
  signal?: AbortSignal;
  /** Called once the device is open, before any download. */
  onDevice?: (device: Device) => void;
  onProgress?: (progress: Progress) => void;
  /** By default a warning goes to `console.warn`. */
  onWarning?: (problem: Problem) => void;
}

export interface Message {
  role: string;
  content: string;
}

/** A setting that is left out comes from the model's files. */
export interface GenerateOptions {
  maxTokens?: number;
  /** 0 is greedy. */
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repeatPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  seed?: number;
  stop?: string[];
  /** Whether the model thinks first, or how hard, as far as its chat template offers that. */
  think?: boolean | "low" | "medium" | "high";
  /** Goes on with the last message, which is the assistant's. */
  continueReply?: boolean;
  signal?: AbortSignal;
}

export interface Reply {
  /** All of it, thinking included. */
  text: string;
  /** What the model thought first, if it did. */
  reasoning: string | null;
  /** The text after any thinking. */
  answer: string;
  tokens: number[];
  promptTokens: number[];
  finishReason: "stop" | "length" | "context";
  /** The one of `stop` that ended it. */
  stopString: string | null;
  seed: number;
}

/** The text of a reply, in pieces of whole characters. Leaving the loop stops the work. */
export interface Generation extends AsyncIterable<string> {
  /** Since the first token; null until there are two. */
  readonly tokensPerSecond: number | null;
  /** The thinking so far, and the text after it. Either may be ahead of the pieces that have been read. */
  readonly reasoning: string;
  readonly answer: string;
  /** Waits for the end. */
  reply(): Promise<Reply>;
}

export interface EmbedOptions {
  promptName?: string;
  dimensions?: number;
  normalize?: boolean;
  /** Cuts a text that is too long, with a warning. By default that is an error. */
  truncate?: boolean;
  signal?: AbortSignal;
}

export interface Model {
  readonly task: "generate" | "embed";
  readonly device: Device;
  readonly context: number;
  /** All that was warned of, a GPU that was passed over included. */
  readonly warnings: readonly Problem[];
  /** The size of its WebAssembly memory after loading, which is also the most that loading took. */
  readonly wasmBytes: number;
  /** Continues a text as it is. */
  generate(prompt: string, options?: GenerateOptions): Generation;
  /** The assistant's next turn. Send the whole conversation: earlier turns come from the cache. */
  chat(messages: Message[], options?: GenerateOptions): Generation;
  /** A vector for each text. */
  embed(texts: string[], options?: EmbedOptions): Promise<Float32Array[]>;
  /** The logits after each token, fed `step` at a time. */
  logits(tokens: number[], options?: { step?: number; signal?: AbortSignal }): Promise<Float32Array[]>;
  /** Frees all its memory. Work that is under way is rejected. */
  free(): void;
}

/** Opens the device, then finds or downloads the model, and loads it in a worker of its own. */
export function load(source: Source, options?: LoadOptions): Promise<Model>;

export interface StoredModel {
  /** What `load` takes for it. */
  source: string;
  bytes: number;
  /** Deletes its files. */
  remove(): Promise<void>;
}

/** The models whose downloads are kept, whole or in part. Those from `hub` go by their ids, and the others by their URLs. */
export function storedModels(options?: { hub?: string }): Promise<StoredModel[]>;

/** Deletes every download that was kept. */
export function clearCache(): Promise<void>;
