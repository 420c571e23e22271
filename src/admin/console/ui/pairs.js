// The editor for names and typed values: arguments, headers, properties, a policy's definition.
import { h } from "../core/dom.js";
import { isPlain, literal } from "../core/json.js";
import { guessType, inputFor, readValue, typeOf, VALUE_TYPES } from "../core/values.js";
import { button } from "./elements.js";
import { input, select } from "./form.js";

/** @import { Fields } from "../core/types.js" */
/** @import { ValueType } from "../core/values.js" */

let editors = 0;

/**
 * Each line shows its value's type. The type follows the name's example, or else the value, until the user chooses
 * one. An initial value keeps its type.
 * @param {string} legend
 * @param {string} noun One entry, as in "Add header".
 * @param {Fields} examples The names to suggest, each with a typical value.
 * @param {Fields} initial An empty name gives an empty line.
 */
export function pairs(legend, noun, examples = {}, initial = {}) {
  const listId = `names-${++editors}`;
  const lines = h("div", { class: "lines" });
  /** @type {Set<ReturnType<typeof pair>>} */
  const entries = new Set();
  const addButton = button(`Add ${noun}`, () => add().name.focus(), "quiet");

  /** @param {[string, unknown]} [given] */
  function add(given) {
    const entry = pair(noun, listId, examples, given);
    const remove = () => {
      entries.delete(entry);
      line.remove();
      addButton.focus();
      lines.dispatchEvent(new Event("input", { bubbles: true }));
    };
    const line = h("div", {}, entry.name, entry.value, entry.type, button("Remove", remove, "quiet"), entry.note);
    entries.add(entry);
    lines.append(line);
    return entry;
  }

  /**
   * Throws an error that names the entry at fault.
   * @returns {Fields}
   */
  function read() {
    const values = new Map();
    for (const entry of entries) {
      const name = entry.name.value;
      if (values.has(name)) throw new Error(`The ${noun} ${literal(name)} is given twice. Remove one.`);
      values.set(name, entry.read());
    }
    return Object.fromEntries(values);
  }

  for (const [name, value] of Object.entries(initial)) add(name ? [name, value] : undefined);
  const suggestions = Object.keys(examples).map((value) => h("option", { value }));
  const element = h(
    "fieldset",
    { class: "pairs" },
    h("legend", {}, legend),
    lines,
    h("small", {}, 'Quotes around a value make it text and are not stored: "42" is text, and "" is empty.'),
    addButton,
    h("datalist", { id: listId }, suggestions),
  );
  return { element, read };
}

/**
 * @param {string} noun
 * @param {string} listId
 * @param {Fields} examples
 * @param {[string, unknown]} [given]
 */
function pair(noun, listId, examples, given) {
  const label = (/** @type {string} */ part) => ({ placeholder: part, "aria-label": `${part} of ${noun}` });
  const name = input({ value: given?.[0], list: listId, required: true, ...label("Name") });
  const value = input({ value: given && inputFor(given[1]), ...label("Value") });
  const type = select(VALUE_TYPES, given && typeOf(given[1]));
  type.ariaLabel = `Type of ${noun}`;
  const note = h("small");
  let isTypeChosen = Boolean(given);

  function read() {
    try {
      return readValue(value.value, /** @type {ValueType} */ (type.value));
    } catch (error) {
      throw new Error(`The ${noun} ${literal(name.value)} ${/** @type {Error} */ (error).message}`);
    }
  }

  function update() {
    const hasExample = Object.hasOwn(examples, name.value);
    value.placeholder = hasExample ? `e.g. ${examples[name.value]}` : "Value";
    if (!isTypeChosen) type.value = hasExample ? typeOf(examples[name.value]) : guessType(value.value);
    const hidesSomething = (/** @type {string} */ text) => text !== "" && !isPlain(text);
    const notes = [
      hidesSomething(name.value) && `The name is ${literal(name.value)}.`,
      type.value === "text" && hidesSomething(value.value) && `The text is ${literal(read())}.`,
    ];
    note.textContent = notes.filter(Boolean).join(" ");
  }

  name.oninput = () => {
    // Another name may need another type than the one that was loaded.
    if (given) isTypeChosen = name.value === given[0];
    update();
  };
  value.oninput = update;
  type.oninput = () => {
    isTypeChosen = true;
    update();
  };
  return { name, value, type, note, read };
}
