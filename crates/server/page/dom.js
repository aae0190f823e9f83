// Makes and updates elements. A string only ever becomes a text node, so nothing that anyone writes can become markup.

/** @typedef {Node | string | false | undefined | Child[]} Child */

/**
 * An element. An attribute or a child that is false or undefined is left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, string | number | boolean | undefined>} attributes @param {Child[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) made.setAttribute(name, String(value));
  }
  const add = (/** @type {Child} */ child) => (Array.isArray(child) ? child.forEach(add) : child && made.append(child));
  add(children);
  return made;
}

/** A button for `onAction`. @param {string} action @param {string} words @param {Parameters<typeof element>[1]} more */
export function button(action, words, more = {}) {
  return element("button", { type: "button", class: "quiet", "data-action": action, ...more }, words);
}

/** Calls the action of each button within `parent` that is pressed. @param {Element} parent @param {Record<string, (button: HTMLElement) => unknown>} actions */
export function onAction(parent, actions) {
  parent.addEventListener("click", ({ target }) => {
    if (target instanceof HTMLElement && target.ariaDisabled !== "true") actions[target.dataset.action ?? ""]?.(target);
  });
}

/** @template {HTMLElement} T @param {string} selector @param {new () => T} kind @returns {T} */
export function find(selector, kind) {
  const found = document.querySelector(selector);
  if (found instanceof kind) return found;
  throw new Error(`the page has no ${selector}`);
}

export const part = (/** @type {string} */ selector) => find(selector, HTMLElement);

/** Sets an element's text. Setting the same again would make a screen reader repeat it. @param {string} selector @param {string} text */
export function say(selector, text) {
  if (part(selector).textContent !== text) part(selector).textContent = text;
}

/**
 * Makes `old` like `fresh`, and keeps what it can, so that the focus, a selection and an open fold stay. It leaves alone the
 * children of an element that has `data-apart`.
 * @param {Node} old @param {Node} fresh
 */
export function update(old, fresh) {
  if (old instanceof Text && fresh instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
  } else if (old instanceof Element && fresh instanceof Element && old.tagName === fresh.tagName) {
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    if (!fresh.hasAttribute("data-apart")) updateChildren(old, [...fresh.childNodes]);
  } else old.parentNode?.replaceChild(fresh, old);
}

/** @param {Element} parent @param {Node[]} fresh */
export function updateChildren(parent, fresh) {
  const old = [...parent.childNodes];
  for (const [at, node] of fresh.entries()) {
    if (old[at]) update(old[at], node);
    else parent.append(node);
  }
  for (const node of old.slice(fresh.length)) node.remove();
}

/** @param {number} bytes */
export function size(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`;
}
