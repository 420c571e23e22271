// Modal forms. They live outside the page's live regions, so no poll touches what is being typed.
import { h } from "../core/dom.js";
import { button, toast } from "./elements.js";
import { form, submitButton } from "./form.js";
import { live, refresh } from "./live.js";

/** @import { Content } from "../core/dom.js" */

/**
 * @typedef {object} Dialog
 * @property {string} title
 * @property {Content} content
 * @property {string} verb The label of the button that does it.
 * @property {(closed: AbortSignal) => Promise<string | Node>} submit Gives a sentence to close the dialog with, or an
 *   element to show in it.
 * @property {boolean} [destructive]
 */

/** @param {Dialog} dialog */
export function openDialog({ title, content, verb, submit, destructive }) {
  const closed = new AbortController();
  const close = button("Cancel", () => element.close());
  // A stray Enter must not destroy anything.
  close.autofocus = Boolean(destructive);

  const body = form(content, [close, submitButton(verb, destructive ? "primary danger" : "primary")], async () => {
    try {
      const result = await submit(closed.signal);
      if (result instanceof Node) {
        close.textContent = "Close";
        return result;
      }
      element.close();
      // A preview in the dialog must not ask about what has just been deleted.
      element.remove();
      toast(result);
      return null;
    } finally {
      refresh();
    }
  });
  const element = h("dialog", { "aria-label": title }, h("h2", {}, title), body);
  element.onclose = () => {
    closed.abort();
    element.remove();
  };
  document.body.append(element);
  element.showModal();
}

/**
 * Asks before doing what cannot be undone.
 * @param {string} title
 * @param {Content} consequence
 * @param {string} verb
 * @param {() => Promise<string>} submit
 */
export function askFirst(title, consequence, verb, submit) {
  openDialog({ title, content: h("p", {}, consequence), verb, submit, destructive: true });
}

/**
 * Asks as `askFirst` does, and keeps what it says of the consequences current.
 * @param {string} title
 * @param {() => Promise<Content>} consequences
 * @param {string} verb
 * @param {() => Promise<string>} submit
 */
export function askWithPreview(title, consequences, verb, submit) {
  openDialog({ title, content: live(consequences), verb, submit, destructive: true });
}

/** @param {string} text The name of what a question is about. */
export function subject(text) {
  return h("strong", {}, h("bdi", {}, text));
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
