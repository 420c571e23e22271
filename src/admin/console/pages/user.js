import { create, get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { go } from "../core/route.js";
import { basicLogin, currentUser } from "../core/session.js";
import { link, named } from "../parts/links.js";
import { permissionCards } from "../parts/permissions.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { badge, button, card, facts, heading, muted, notice, row } from "../ui/elements.js";
import { checkbox, field, inline, input, option } from "../ui/form.js";
import { live } from "../ui/live.js";

/** @import { User } from "../core/types.js" */

const TAGS = ["management", "policymaker", "monitoring", "administrator", "impersonator"];

/** @param {URLSearchParams} query */
export function userPage(query) {
  const { name } = named(query);
  const account = live(async () => {
    /** @type {User} */
    const user = await get(path`users/${name}`);
    const details = facts({ Tags: tagBadges(user), Password: user.password_hash ? "set" : "none" });
    return card(
      "Account",
      details,
      button("Edit", () => editUser(user)),
    );
  });
  return [
    heading(name, { above: link("Users", "users"), actions: button("Delete", () => remove(name), "danger") }),
    account,
    ...permissionCards(name),
  ];
}

/** @param {User} user */
export function tagBadges({ tags }) {
  return tags.length ? row(tags.map((tag) => badge(tag))) : muted("none");
}

/** @param {User} [user] Left out to add one. */
export function editUser(user) {
  const name = input({ required: true, value: user?.name, disabled: Boolean(user) });
  const password = input({ type: "password", autocomplete: "new-password" });
  const tags = [...new Set([...TAGS, ...(user?.tags ?? [])])].map((tag) => ({
    tag,
    box: checkbox(user?.tags.includes(tag)),
  }));
  const closing = checkbox();
  const isOwn = user?.name === currentUser()?.name;
  openDialog({
    title: user ? "Edit user" : "Add user",
    verb: "Save",
    content: [
      field("Name", name),
      field("Password", password, user ? "Leave it empty to keep it." : "Without one, only a certificate logs in."),
      user && offerToClose(user.name, password, closing),
      h("fieldset", {}, h("legend", {}, "Tags"), inline(tags.map(({ tag, box }) => option(tag, box)))),
    ],
    async submit() {
      const target = path`users/${user?.name ?? name.value}`;
      // The API clears a password that is left out. The hash is read now, as it may have changed while this was open.
      /** @type {Partial<User>} */
      const { password_hash = "", hashing_algorithm } = user ? await get(target) : {};
      const body = {
        tags: tags.filter(({ box }) => box.checked).map(({ tag }) => tag),
        ...(password.value ? { password: password.value } : { password_hash, hashing_algorithm }),
      };
      await (user ? send("PUT", target, { body }) : create(target, body));
      if (!user) go("user", { name: name.value });
      if (!user || !password.value) return "User saved.";
      if (!closing.checked) return "Password changed. Connections that are open stay open.";
      // A change to one's own password has ended this tab's login.
      return closeConnections(user.name, isOwn ? basicLogin(user.name, password.value) : {});
    },
  });
}

/**
 * Returns an element that appears once a new password is typed.
 * @param {string} name
 * @param {HTMLInputElement} password
 * @param {HTMLInputElement} closing
 */
function offerToClose(name, password, closing) {
  const note = h("small", {}, "A password is checked only at login, so connections that are open stay open.");
  const element = h("div", { hidden: true }, option("Close this user's connections", closing), note);
  password.oninput = () => {
    element.hidden = !password.value;
  };
  get(path`connections/username/${name}`, { page: 1, page_size: 1, columns: "name" }).then(
    ({ total_count }) => note.append(` This user has ${plural(total_count, "connection")}.`),
    () => note.append(" They could not be counted."),
  );
  return element;
}

/**
 * @param {string} name
 * @param {Record<string, string>} login Headers to use in place of the tab's own login.
 */
async function closeConnections(name, login) {
  const headers = { ...login, "X-Reason": "The password was changed" };
  const answer = await send("DELETE", path`connections/username/${name}`, { headers }).catch((error) => {
    throw new Error(`The password was changed, but connections may still be open: ${error.message}`);
  });
  const missed = answer?.unreachable_nodes;
  if (!missed) return "Password changed, and connections closed.";
  return notice("warning", "Password changed. Any connections on these nodes could not be closed:", missed);
}

/** @param {string} name */
function remove(name) {
  const consequence = [
    subject(name),
    " will lose all permissions, and can no longer log in.",
    name === currentUser()?.name && " This is your own login.",
  ];
  askFirst("Delete this user?", consequence, "Delete", async () => {
    await send("DELETE", path`users/${name}`);
    go("users");
    return "User deleted.";
  });
}
