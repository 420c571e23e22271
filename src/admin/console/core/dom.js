// Builds elements, and updates them in place. A string is always a text node, never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | (Leaf | Leaf[])[]} Content */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: never) => unknown)>} Attributes */

/**
 * Makes an HTML element. A function becomes a handler (`onclick`); `false` and `undefined` are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
export function h(tag, attributes = {}, ...content) {
  return fill(document.createElement(tag), attributes, content);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
export function svg(tag, attributes, ...content) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, content);
}

/** @param {string} id An element of index.html. */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Makes `parent` show `content` with the fewest changes, so that focus, selection and scrolling survive.
 * An element with a `data-key` is reused only for the same key: a focused button never comes to mean another row.
 * @param {Element} parent
 * @param {Content[]} content
 */
export function patch(parent, ...content) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = nodes(content).map((next) => {
    const old = spare.get(identity(next))?.shift();
    if (old) update(old, next);
    return old ?? next;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();

  let cursor = parent.firstChild;
  for (const node of wanted) {
    // Moving a node drops its focus and selection, so the others move around it.
    if (node === cursor || inUse(node)) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

/**
 * @param {Node} old
 * @param {Node} next
 */
function update(old, next) {
  if (old === next) return;
  if (!(old instanceof Element && next instanceof Element)) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old instanceof HTMLElement && next instanceof HTMLElement) old.onclick = next.onclick;
  patch(old, [...next.childNodes]);
}

/** @param {Node} node */
function identity(node) {
  return `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
}

/** @param {Node} node */
function inUse(node) {
  return node.contains(document.activeElement) || node.contains(getSelection()?.anchorNode ?? null);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
function fill(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodes(content));
  return element;
}

/** @param {Content[]} content */
function nodes(content) {
  return content
    .flat(2)
    .filter((leaf) => leaf || leaf === 0)
    .map((leaf) => (leaf instanceof Node ? leaf : new Text(String(leaf))));
}
