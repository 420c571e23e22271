import { link } from "../parts/links.js";
import { button, heading, muted } from "../ui/elements.js";
import { searchableList } from "../ui/list.js";
import { editUser, tagBadges } from "./user.js";

/** @type {import("../ui/table.js").Column<import("../core/types.js").User>[]} */
const COLUMNS = [
  { title: "Name", sort: "name", cell: ({ name }) => link(name, "user", { name }) },
  { title: "Tags", cell: tagBadges },
  { title: "Password", cell: (user) => (user.password_hash ? "set" : muted("none")) },
];

export function usersPage() {
  return [
    heading("Users", { actions: button("Add user", () => editUser(), "primary") }),
    searchableList({ source: () => "users", columns: COLUMNS, key: (user) => user.name, none: "No users." }),
  ];
}
