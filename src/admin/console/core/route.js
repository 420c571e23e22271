// Addresses look like `#/queue?vhost=%2F&name=orders`. Names travel in the query, where any text is safe.

export function currentRoute() {
  const [, path = "", search] = location.hash.match(/^#\/([^?]*)(.*)/) ?? [];
  return { path, query: new URLSearchParams(search) };
}

/**
 * @param {string} path
 * @param {Record<string, string> | URLSearchParams} [query]
 */
export function href(path, query) {
  const search = String(new URLSearchParams(query));
  return search ? `#/${path}?${search}` : `#/${path}`;
}

/**
 * @param {string} path
 * @param {Record<string, string>} [query]
 */
export function go(path, query) {
  location.hash = href(path, query);
}

/**
 * Saves a list's state in the URL without redrawing the page, so that Back and a reload restore it.
 * @param {Record<string, string>} changes An empty value removes the entry.
 */
export function remember(changes) {
  const { path, query } = currentRoute();
  for (const [name, value] of Object.entries(changes)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  history.replaceState(null, "", href(path, query));
}

/** @param {string} name */
export function recall(name) {
  return currentRoute().query.get(name) ?? "";
}
