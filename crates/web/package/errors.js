/** @import { Problem } from "./index.d.ts" */

export class SurefootError extends Error {
  /** @param {string} kind @param {Problem} problem */
  constructor(kind, { what, why, fix }) {
    super(`${what}: ${why.replace(/\.$/, "")}. ${fix}`);
    this.name = "SurefootError";
    this.kind = kind;
    this.what = what;
    this.why = why;
    this.fix = fix;
  }
}

/** @param {string} kind @param {string} what @param {string} why @param {string} fix */
export function failure(kind, what, why, fix) {
  return new SurefootError(kind, { what, why, fix });
}
