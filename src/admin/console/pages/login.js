import { h } from "../core/dom.js";
import { logIn } from "../core/session.js";
import { brand, notice } from "../ui/elements.js";
import { field, form, input, submitButton } from "../ui/form.js";

/**
 * @param {() => void} done
 * @param {string} [reason]
 */
export function loginPage(done, reason) {
  const name = input({ name: "username", autocomplete: "username", required: true });
  const password = input({ name: "password", type: "password", autocomplete: "current-password" });
  const submit = async () => {
    await logIn(name.value, password.value);
    done();
    return null;
  };
  return h(
    "main",
    { class: "login" },
    h("h1", {}, brand()),
    reason && notice("warning", reason),
    form([field("User name", name), field("Password", password)], submitButton("Log in"), submit),
  );
}
