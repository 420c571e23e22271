// An input for the name of a queue or an exchange, which suggests those that match what is typed.
import { get, path } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { input } from "../ui/form.js";

const SUGGESTIONS_MAX = 20;
const TYPING_PAUSE_MS = 150;

/**
 * @param {string} vhost
 * @param {() => string} collection `queues` or `exchanges`.
 */
export function nameInput(vhost, collection) {
  const suggestions = h("datalist", { id: "existing-names" });
  const element = input({ required: true, list: suggestions.id });

  async function suggest() {
    const query = { name: element.value, columns: "name", sort: "name", page: 1, page_size: SUGGESTIONS_MAX };
    /** @type {{items: {name: string}[]}} */
    const { items } = await get(collection() + path`/${vhost}`, query);
    patch(
      suggestions,
      items.map(({ name }) => name && h("option", { value: name })),
    );
  }

  let pause = 0;
  element.onfocus = element.oninput = () => {
    clearTimeout(pause);
    // The form works without suggestions, and reports any real fault when it is sent.
    pause = setTimeout(() => suggest().catch(() => patch(suggestions)), TYPING_PAUSE_MS);
  };
  return { input: element, suggestions };
}
