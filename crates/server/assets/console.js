// Keeps a page up to date: it fetches its own address again, and changes only what differs, so that
// focus, typed text and open details stay as they are. Every page also works without this script.

const PATIENCE_MS = 4_000;
const FETCH_LIMIT_MS = 30_000;
/** A page that is slow to fetch and patch waits this many times as long before its next update. */
const REST_FACTOR = 10;

/**
 * @param {Element} shown
 * @param {Element} fresh
 */
function patchAttributes(shown, fresh) {
  for (const name of shown.getAttributeNames()) {
    // Whether details are open is up to the reader.
    if (!fresh.hasAttribute(name) && name !== "open") {
      shown.removeAttribute(name);
    }
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) {
      shown.setAttribute(name, value);
    }
  }
}

/**
 * @param {Node} node
 * @returns {string} Empty unless it is an element with an id.
 */
function idOf(node) {
  return node instanceof Element ? (node.getAttribute("id") ?? "") : "";
}

/**
 * An element with an id only ever takes the content of the same id, so a reason that is being typed
 * stays with its revision while others come and go. No node is moved, since that would drop its focus.
 *
 * @param {Element} shown
 * @param {Element} fresh
 */
function patchChildren(shown, fresh) {
  const wanted = [...fresh.childNodes];
  const wantedIds = new Set(wanted.map(idOf));
  /** @type {Map<string, ChildNode>} */
  const kept = new Map();
  for (const node of [...shown.childNodes]) {
    if (idOf(node) && wantedIds.has(idOf(node))) {
      kept.set(idOf(node), node);
    } else if (idOf(node)) {
      node.remove();
    }
  }

  let next = shown.firstChild;
  for (const node of wanted) {
    const twin = kept.get(idOf(node));
    kept.delete(idOf(node));
    if (twin?.isConnected) {
      removeBetween(next, twin);
      next = twin;
    }
    if (next?.nodeName === node.nodeName && idOf(next) === idOf(node)) {
      patch(next, node);
      next = next.nextSibling;
    } else {
      shown.insertBefore(node, next);
    }
  }
  removeBetween(next, null);
}

/**
 * @param {ChildNode | null} first
 * @param {ChildNode | null} end It stays. Null means the end of the parent.
 */
function removeBetween(first, end) {
  let node = first;
  while (node && node !== end) {
    const following = node.nextSibling;
    node.remove();
    node = following;
  }
}

/**
 * @param {Node} shown
 * @param {Node} fresh
 */
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) {
    return;
  }
  if (shown instanceof Element && fresh instanceof Element) {
    patchAttributes(shown, fresh);
    patchChildren(shown, fresh);
  } else {
    shown.nodeValue = fresh.nodeValue;
  }
}

/** @param {string} text Empty hides the warning. */
function warn(text) {
  const warning = document.getElementById("stale");
  if (warning) {
    warning.textContent = text;
    warning.hidden = !text;
  }
}

/**
 * A revision that no longer waits keeps its place and what was typed for it, with its buttons off.
 * Otherwise the next one's Approve would slide under a pointer that rests on this one's.
 *
 * @param {Document} page The fresh one, which gets a copy of each such revision.
 */
function keepDeparted(page) {
  const list = page.getElementById("reviews");
  /** @type {Element | null} */
  let previous = null;
  for (const shown of document.querySelectorAll("#reviews > article")) {
    /** @type {Element | null} */
    let fresh = page.getElementById(shown.id);
    if (!fresh) {
      fresh = page.importNode(shown, true);
      markAsDeparted(fresh);
      list?.insertBefore(fresh, previous ? previous.nextSibling : list.firstChild);
    }
    previous = fresh;
  }
}

/** @param {Element} article */
function markAsDeparted(article) {
  article.classList.add("departed");
  article.querySelector(".badge")?.replaceChildren("No longer waits");
  for (const button of article.querySelectorAll("button")) {
    button.disabled = true;
  }
}

/** @returns {Promise<string>} Why the page could not be updated, or nothing if it was. */
async function update() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(FETCH_LIMIT_MS) });
  if (response.redirected) {
    if ([...document.querySelectorAll("textarea")].some((field) => field.value)) {
      return "Your session has ended. Copy what you typed, and reload the page to sign in.";
    }
    location.assign(response.url);
    return "";
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) {
    return page.querySelector(".lead")?.textContent ?? `The server answers ${response.status}.`;
  }
  document.title = page.title;
  keepDeparted(page);
  for (const id of ["header", "main"]) {
    const [shown, fresh] = [document.getElementById(id), page.getElementById(id)];
    if (shown && fresh) {
      patch(shown, fresh);
    }
  }
  return "";
}

/** @param {number} pause In milliseconds. */
async function keepUpToDate(pause) {
  let updatedAt = new Date();
  let took = 0;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, Math.max(pause, took * REST_FACTOR)));
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const since = `Not updated since ${updatedAt.toLocaleTimeString()}.`;
    const began = performance.now();
    const overdue = setTimeout(() => warn(`${since} The server is slow to answer.`), PATIENCE_MS);
    const problem = await update().catch(() => "The server does not answer. This page keeps trying.");
    clearTimeout(overdue);
    took = problem ? 0 : Math.min(performance.now() - began, 2000);
    warn(problem && `${since} ${problem}`);
    if (!problem) {
      updatedAt = new Date();
    }
  }
}

// The second half of a double click would land on the next page, where another verdict's button may be.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target instanceof HTMLButtonElement && event.target.closest(".verdict")) {
    event.preventDefault();
  }
});
if (!window.isSecureContext) {
  document.getElementById("insecure")?.removeAttribute("hidden");
}
const seconds = Number(document.body.dataset.refresh);
if (seconds > 0) {
  await keepUpToDate(seconds * 1000);
}

export {};
