import { create, get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { go } from "../core/route.js";
import { currentUser } from "../core/session.js";
import { link, named } from "../parts/links.js";
import { permissionCards } from "../parts/permissions.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { badge, button, card, facts, heading, muted, row } from "../ui/elements.js";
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
  openDialog({
    title: user ? "Edit user" : "Add user",
    verb: "Save",
    content: [
      field("Name", name),
      field("Password", password, user ? "Leave it empty to keep it." : "Without one, only a certificate logs in."),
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
      return "User saved.";
    },
  });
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
