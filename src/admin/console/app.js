// The entry point: shows the login form, or the page that the address names.

import { byId, h } from "./core/dom.js";
import { currentRoute, href } from "./core/route.js";
import { currentUser, logOut, may, onSessionEnd, resume } from "./core/session.js";
import { loginPage } from "./pages/login.js";
import { pages } from "./pages.js";
import { availabilityNotice, forgetAvailability } from "./parts/availability.js";
import { closeDialogs } from "./ui/dialog.js";
import { brand, button, heading, notice } from "./ui/elements.js";

const app = byId("app");

/** @param {string} [reason] Why the user must log in again. */
function showLogin(reason) {
  closeDialogs();
  forgetAvailability();
  document.title = "Log in · shardmq";
  app.replaceChildren(loginPage(showPage, reason));
  app.querySelector("input")?.focus();
}

function showPage() {
  const user = currentUser();
  if (!user) return;
  closeDialogs();
  const { path, query } = currentRoute();
  const page = pages().find((page) => page.path === path);
  const main = h("main", { tabindex: -1 }, availabilityNotice());
  if (page && may(page.needs)) main.append(...page.draw(query));
  else if (page) main.append(heading("Not allowed"), notice("warning", `This page needs the ${page.needs} tag.`));
  else main.append(heading("Not found"), notice("warning", "The console has no such page."));

  app.replaceChildren(h("div", { class: "shell" }, sidebar(user.name, page?.under ?? path), main));
  document.title = `${main.querySelector("h1")?.textContent} · shardmq`;
  app.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  scrollTo(0, 0);
  // The next Tab goes into the page, and a screen reader starts there.
  main.focus({ preventScroll: true });
}

/**
 * @param {string} userName
 * @param {string} currentPath
 */
function sidebar(userName, currentPath) {
  const links = pages()
    .filter((page) => page.label && may(page.needs))
    .map((page) => h("a", { href: href(page.path), "aria-current": page.path === currentPath && "page" }, page.label));
  return h(
    "aside",
    { class: "sidebar" },
    brand(),
    h("nav", { "aria-label": "Pages" }, links),
    h("div", { class: "account" }, h("bdi", {}, userName), button("Log out", logOut, "quiet")),
  );
}

onSessionEnd(showLogin);
addEventListener("hashchange", showPage);
if (await resume()) showPage();
else showLogin();
