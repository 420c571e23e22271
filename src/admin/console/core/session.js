// Who is logged in, and what their tags allow.
import { get, hasStatus, send, token } from "./api.js";

/** @typedef {"monitoring" | "policymaker" | "administrator"} Tag */

/** @type {{name: string, tags: string[], cluster_node?: string} | undefined} */
let user;
/** @type {(reason?: string) => void} */
let ended = () => {};

export function currentUser() {
  return user;
}

export function isClustered() {
  return user?.cluster_node !== undefined;
}

/** @param {Tag} [tag] */
export function may(tag) {
  return !tag || Boolean(user?.tags.some((own) => own === tag || own === "administrator"));
}

/**
 * @param {string} name
 * @param {string} password
 */
export function basicLogin(name, password) {
  return { Authorization: `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`${name}:${password}`)))}` };
}

/**
 * @param {string} name
 * @param {string} password
 */
export async function logIn(name, password) {
  token.set((await send("POST", "login", { headers: basicLogin(name, password) })).token);
  user = await get("whoami");
}

/** Picks up this tab's login after a reload. */
export async function resume() {
  if (token.get()) user = await get("whoami").catch(() => undefined);
  return user !== undefined;
}

export async function logOut() {
  // The tab forgets the token even if the broker cannot be told.
  await send("DELETE", "login").catch(() => {});
  end();
}

/** @param {typeof ended} listener */
export function onSessionEnd(listener) {
  ended = listener;
}

/** @param {string} [reason] */
function end(reason) {
  token.clear();
  user = undefined;
  ended(reason);
}

// A 401 means either a missing permission or a login that has ended. Only the latter also fails `whoami`.
addEventListener("unauthorized", () =>
  get("whoami").catch((error) => {
    if (user && hasStatus(error, 401)) end("Your login has ended. Log in again.");
  }),
);
