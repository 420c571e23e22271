// An editor for names and values: arguments, headers, properties, a policy's definition.
import { h } from "../core/dom.js";
import { parseJson } from "../core/json.js";
import { button } from "./elements.js";
import { input } from "./form.js";

/** @import { Fields } from "../core/types.js" */

let editors = 0;

/**
 * A value is JSON if it reads as JSON, and text if not. It is always text for a name whose example is text.
 * @param {string} legend
 * @param {string} noun One entry, as in "Add header".
 * @param {Fields} examples The names to suggest, each with a typical value.
 * @param {Fields} initial
 */
export function pairs(legend, noun, examples = {}, initial = {}) {
  const listId = `names-${++editors}`;
  const lines = h("div", { class: "lines" });
  /** @type {Set<{name: HTMLInputElement, value: HTMLInputElement}>} */
  const entries = new Set();
  const addButton = button(`Add ${noun}`, () => add("", "").focus(), "quiet");

  /** @type {(name: string, text: string) => unknown} */
  const parse = (name, text) => (typeof examples[name] === "string" ? text : jsonOrText(text));

  /** @type {(nameText: string, valueText: string) => HTMLInputElement} */
  const add = (nameText, valueText) => {
    const name = input({
      value: nameText,
      list: listId,
      required: true,
      placeholder: "Name",
      "aria-label": `Name of ${noun}`,
    });
    const value = input({ value: valueText, placeholder: "Value", "aria-label": `Value of ${noun}` });
    name.oninput = () => {
      value.placeholder = Object.hasOwn(examples, name.value) ? `e.g. ${examples[name.value]}` : "Value";
    };
    const entry = { name, value };
    const remove = () => {
      entries.delete(entry);
      line.remove();
      addButton.focus();
    };
    const line = h("div", {}, name, value, button("Remove", remove, "quiet"));
    entries.add(entry);
    lines.append(line);
    return name;
  };

  for (const [name, value] of Object.entries(initial)) {
    add(name, typeof value === "string" && parse(name, value) === value ? value : JSON.stringify(value));
  }
  const suggestions = Object.keys(examples).map((value) => h("option", { value }));
  return {
    element: h(
      "fieldset",
      { class: "pairs" },
      h("legend", {}, legend),
      lines,
      h("small", {}, 'Numbers, true, false and lists are read as JSON. Write "42" to keep it text.'),
      addButton,
      h("datalist", { id: listId }, suggestions),
    ),
    /** @returns {Fields} */
    read: () => Object.fromEntries([...entries].map(({ name, value }) => [name.value, parse(name.value, value.value)])),
  };
}

/** @param {string} text */
function jsonOrText(text) {
  try {
    return parseJson(text);
  } catch {
    return text;
  }
}
