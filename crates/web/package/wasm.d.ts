// What crates/web/src exports, so that the package can be type-checked before it is built. Strings are JSON.
declare module "*/surefoot_web.js" {
  /** Resolves to true if the work should stop. */
  type Pause = () => Promise<boolean>;
  export interface Matrix {
    values: Float32Array;
    width: number;
    truncated: number;
    free(): void;
  }
  export interface Model {
    describe(): string;
    generate(prompt: string, options: string, pause: Pause, onText: (text: string, tokens: number, reasoning: string, answer: string) => void): Promise<string>;
    logits(tokens: string, step: number, pause: Pause): Promise<Matrix>;
    embed(texts: string, options: string, pause: Pause): Promise<Matrix>;
  }
  export interface Device {
    describe(): string;
    load(settings: string, onProgress: (done: number, total: number) => void): Model;
  }
  export function open(request: string): Promise<Device>;
  export function mount(name: string, length: number, read: (offset: number, length: number) => Uint8Array): void;
  export default function start(): Promise<{ memory: WebAssembly.Memory }>;
}

declare class FileReaderSync {
  readAsArrayBuffer(blob: Blob): ArrayBuffer;
}
