// Forms and their labelled inputs.
import { h } from "../core/dom.js";
import { failure, isRepeatedClick } from "./elements.js";

/** @import { Attributes, Content } from "../core/dom.js" */

let hints = 0;

/**
 * A form that runs one `submit` at a time, and shows its result or error. A double click or a held Enter submits once.
 * @param {Content} inputs
 * @param {Content} buttons
 * @param {() => Promise<Content>} submit
 */
export function form(inputs, buttons, submit) {
  const outcome = h("div", { class: "outcome" });
  const element = h("form", {}, inputs, outcome, h("footer", { class: "actions" }, buttons));
  element.onclick = (event) => {
    if (isRepeatedClick(event) && event.target instanceof HTMLButtonElement) event.preventDefault();
  };
  element.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter" && !(event.target instanceof HTMLTextAreaElement)) event.preventDefault();
  };
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    outcome.replaceChildren();
    const content = await submit().catch(failure);
    if (content) outcome.append(h("div", { class: "stack" }, content));
    element.ariaBusy = null;
    outcome.scrollIntoView({ block: "nearest" });
  };
  return element;
}

/**
 * @param {string} label
 * @param {string} look
 */
export function submitButton(label, look = "primary") {
  return h("button", { type: "submit", class: look }, label);
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {string} [hint]
 */
export function field(label, control, hint) {
  const id = `hint-${++hints}`;
  control.ariaLabel = label;
  if (hint) control.setAttribute("aria-describedby", id);
  return h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", { id }, hint));
}

/**
 * @param {string} label
 * @param {HTMLInputElement} box
 */
export function option(label, box) {
  return h("label", { class: "option" }, box, label);
}

/** @param {Attributes} [attributes] */
export function input(attributes) {
  return h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });
}

export function checkbox(checked = false) {
  return h("input", { type: "checkbox", checked });
}

/**
 * @param {string[]} values
 * @param {string} [chosen]
 * @param {string} [blank] The label of the empty value.
 */
export function select(values, chosen, blank) {
  const options = values.map((value) => h("option", { value, selected: value === chosen }, value || blank));
  return h("select", {}, options);
}

/** @param {Content[]} inputs */
export function inline(...inputs) {
  return h("div", { class: "inline" }, ...inputs);
}
