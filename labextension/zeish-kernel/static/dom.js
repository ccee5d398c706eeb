// Builds elements. A string is only ever a text node, so nothing that a guest sent can become markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 */
export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 */
export function shape(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} Made
 * @param {Made} node
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
function fill(node, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  children.forEach((child) => child && node.append(child));
  return node;
}

/** @param {Child[][]} rows */
export function table(rows) {
  const body = rows.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell))));
  return element("table", { class: "zeish-table" }, ...body);
}

/**
 * @param {string} label
 * @param {() => unknown} action
 */
export function button(label, action) {
  const node = element("button", { class: "jp-mod-styled" }, label);
  node.addEventListener("click", action);
  return node;
}

/** @param {string} text */
export const code = (text) => element("span", { class: "zeish-code" }, text);

/** @param {string} text */
export const note = (text) => element("p", { class: "zeish-note" }, text);
