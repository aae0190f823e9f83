// Tells of what went wrong, in words that fit the page.
import { say } from "./dom.js";

/** A flag, a variable, a route or a piece of code. */
const NOT_ON_THE_PAGE = /--[a-z]|[A-Z]_[A-Z]|\/v1\/|`|\(\)/;

/** @param {unknown} error */
export const said = (error) => (error instanceof Error ? error.message : String(error));

/** Shows one problem above the box for a message, in place of the last. @param {unknown} error */
export const complain = (error) => say("#problem", said(error));

/** `message`, with `advice` in place of any remedy that only a program or a terminal could follow. @param {string} message @param {string} advice */
export function fitted(message, advice) {
  const [cause, ...remedies] = message.split(/(?<=\.) (?=[A-Z`])/);
  const usable = remedies.filter((sentence) => !NOT_ON_THE_PAGE.test(sentence));
  return [cause.replace(/^(cannot|the) /, (word) => word[0].toUpperCase() + word.slice(1)), ...usable, usable.length < remedies.length && advice].filter(Boolean).join(" ");
}
