// The form that publishes one message.
import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { openDialog } from "../ui/dialog.js";
import { notice } from "../ui/elements.js";
import { checkbox, field, inline, input, option } from "../ui/form.js";
import { pairs } from "../ui/pairs.js";
import { MESSAGE_PROPERTIES } from "./arguments.js";

/**
 * @param {string} vhost
 * @param {string} exchange
 * @param {string} [fixedKey] The routing key, if the user is not to choose it.
 */
export function publish(vhost, exchange, fixedKey) {
  const key = input();
  const body = h("textarea", { rows: 6, spellcheck: "false" });
  const [persistent, base64] = [checkbox(true), checkbox()];
  const properties = propertyEditors();

  openDialog({
    title: "Publish a message",
    verb: "Publish",
    content: [
      fixedKey === undefined && field("Routing key", key),
      field("Body", body),
      inline(option("Persistent", persistent), option("Written as base64", base64)),
      properties.elements,
    ],
    async submit() {
      const message = {
        routing_key: fixedKey ?? key.value,
        payload: body.value,
        payload_encoding: base64.checked ? "base64" : "string",
        properties: { delivery_mode: persistent.checked ? 2 : 1, ...properties.read() },
      };
      const { routed } = await send("POST", path`exchanges/${vhost}/${exchange}/publish`, { body: message });
      return routed ? notice("good", "Published.") : notice("warning", "Published, but no queue took it.");
    },
  });
}

/** The editors for a message's headers and its other properties. */
export function propertyEditors() {
  const headers = pairs("Headers", "header");
  const properties = pairs("Properties", "property", MESSAGE_PROPERTIES);
  return {
    elements: [headers.element, properties.element],
    read() {
      const given = properties.read();
      if ("headers" in given) throw new Error('Give the property "headers" under Headers, one header to a line.');
      return { ...given, headers: headers.read() };
    },
  };
}
