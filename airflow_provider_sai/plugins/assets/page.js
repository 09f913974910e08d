// Shared by all pages: Airflow's theme and time zone, and the automatic refresh.
// The server renders and escapes all text. These scripts only move rendered nodes.
"use strict";

const POLL_INTERVAL_MS = 3000;
const FINISHED_POLL_INTERVAL_MS = 10000;
const AIRFLOW_SYNC_INTERVAL_MS = 300;
const MIN_WIDTH_PX = 320;
// Airflow has the selected try and loop iteration in its own URL, and does not pass them to the iframe.
const SELECTION_PARAMS = ["try_number", "region_id", "region_index"];

const findElement = (selector) => document.querySelector(selector);
const airflowDocument = window.frameElement?.ownerDocument;

function syncTheme() {
  const copyTheme = () => {
    const isDark = airflowDocument.documentElement.classList.contains("dark");
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
  };
  new MutationObserver(copyTheme).observe(airflowDocument.documentElement, { attributeFilter: ["class"] });
  copyTheme();
}

/** In a narrow window, Airflow scrolls horizontally. Limit the iframe to the visible width. */
function fitWindow() {
  const visibleWidth = airflowDocument.documentElement.clientWidth - Math.max(0, frameElement.getBoundingClientRect().left);
  frameElement.style.maxWidth = `${Math.max(visibleWidth, MIN_WIDTH_PX)}px`;
}

/** Return the time zone that is selected in Airflow's sidebar, or else that of the browser. */
function getTimeZone() {
  try {
    return Intl.DateTimeFormat(undefined, { timeZone: JSON.parse(localStorage.timezone) }).resolvedOptions().timeZone;
  } catch {
    return Intl.DateTimeFormat().resolvedOptions().timeZone;
  }
}

function localizeTimes(root) {
  const zone = getTimeZone();
  // The Swedish locale has Airflow's date format, YYYY-MM-DD.
  const format = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium", timeZone: zone });
  const today = format.format(new Date()).slice(0, 11);
  for (const time of root.querySelectorAll("time")) {
    const date = new Date((time.dateTime ||= time.textContent));
    if (isNaN(date)) continue;
    const text = format.format(date);
    time.title = `${text} ${zone}`;
    time.textContent = "omitToday" in time.dataset ? text.replace(today, "") : time.title;
  }
}

/** Make `node` equal to `updated` with minimal changes, to preserve scroll position, focus and selection. */
function patchNode(node, updated) {
  if (node.nodeName !== updated.nodeName || node.nodeName === "TEMPLATE") return node.replaceWith(updated);
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== updated.nodeValue) node.nodeValue = updated.nodeValue;
    return;
  }
  for (const { name } of [...node.attributes]) if (!updated.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of updated.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const [children, newChildren] = [[...node.childNodes], [...updated.childNodes]];
  newChildren.forEach((child, index) => (children[index] ? patchNode(children[index], child) : node.append(child)));
  for (const child of children.slice(newChildren.length)) child.remove();
}

/** The "Sai turn" link has no try_number, so use that of the page on which it was clicked. */
function getReferrerSelection() {
  const url = airflowDocument.defaultView.navigation?.activation?.from?.url;
  const isFromDetails = url && new URL(url).pathname === airflowDocument.location.pathname.replace(/plugin\/sai$/, "details");
  const tryNumber = isFromDetails && new URL(url).searchParams.get("try_number");
  return tryNumber ? { try_number: tryNumber } : {};
}

/** Fetches the page periodically, and applies the changes to the DOM. */
const refresher = {
  selection: {},
  airflowSelection: "{}",
  timer: null,
  requestCount: 0,

  start() {
    this.scheduleRefresh();
    if (airflowDocument && "query" in document.body.dataset) {
      const referrerSelection = getReferrerSelection();
      setInterval(() => this.syncSelection(referrerSelection), AIRFLOW_SYNC_INTERVAL_MS);
      this.syncSelection(referrerSelection);
    }
    if ((document.body.dataset.zone ?? getTimeZone()) !== getTimeZone()) this.refresh();
  },

  syncSelection(referrerSelection) {
    const query = [...new URLSearchParams(airflowDocument.location.search)];
    const selection = { ...referrerSelection, ...Object.fromEntries(query.filter(([name]) => SELECTION_PARAMS.includes(name))) };
    if (JSON.stringify(selection) === this.airflowSelection) return;
    this.airflowSelection = JSON.stringify(selection);
    this.applySelection(selection);
  },

  applySelection(selection) {
    this.selection = selection;
    document.body.ariaBusy = "true";
    this.refresh();
  },

  scheduleRefresh() {
    // A page with an ETag changes only if its task does, and its validation makes no request to Sai.
    const isFinished = document.body.dataset.etag && findElement(".banner.success, .banner.danger");
    const tick = () => (document.hidden ? this.scheduleRefresh() : this.refresh());
    this.timer = setTimeout(tick, isFinished ? FINISHED_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
  },

  async refresh() {
    clearTimeout(this.timer);
    const requestNumber = ++this.requestCount;
    const url = new URL(location);
    for (const [name, value] of Object.entries(this.selection)) url.searchParams.set(name, value);
    if ("zone" in document.body.dataset) url.searchParams.set("zone", getTimeZone());
    const headers = { "If-None-Match": document.body.dataset.etag ?? "" };
    const response = await fetch(url, { headers }).catch(() => null);
    const html = await response?.text().catch(() => "");
    if (requestNumber !== this.requestCount) return;

    const updated = new DOMParser().parseFromString(html ?? "", "text/html").body;
    const isNewlyDegraded = "degraded" in updated.dataset && !("degraded" in document.body.dataset);
    const isSameTurn = updated.dataset.query === document.body.dataset.query;
    if (response?.status === 304) this.showStaleNotice("");
    else if ([401, 403].includes(response?.status)) this.showStaleNotice("Not up to date. Log in to Airflow again.");
    else if (!("autoRefresh" in updated.dataset)) this.showStaleNotice("Not up to date: Airflow is not responding.");
    else if (isNewlyDegraded && isSameTurn) this.showStaleNotice("Not up to date: the API server can't read from Sai.");
    else this.applyUpdate(updated);
    document.body.ariaBusy = null;
    this.scheduleRefresh();
  },

  applyUpdate(updated) {
    this.showStaleNotice("");
    delete document.body.dataset.degraded;
    Object.assign(document.body.dataset, updated.dataset);
    localizeTimes(updated);
    for (const part of updated.querySelectorAll("[data-part]")) patchNode(findElement(`#${part.id}`), part);
    if (findElement("#player")) player.update(updated.querySelector("#player"));
  },

  showStaleNotice(text) {
    Object.assign(findElement("#stale"), { textContent: text, hidden: !text });
  },
};

/** Links point to Airflow's pages, which must open in the top window instead of the iframe. */
function followLink(event, link) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  airflowDocument.defaultView.history.pushState(null, "", link.href);
  airflowDocument.defaultView.dispatchEvent(new PopStateEvent("popstate"));
}

if (airflowDocument) {
  syncTheme();
  fitWindow();
  setInterval(fitWindow, AIRFLOW_SYNC_INTERVAL_MS);
}
addEventListener("storage", () => localizeTimes(document.body));
document.addEventListener("click", (event) => {
  const [link, selector] = [event.target.closest("a"), event.target.closest("[data-select]")];
  if (link && airflowDocument) followLink(event, link);
  if (selector) refresher.applySelection({ ...refresher.selection, ...Object.fromEntries(new URLSearchParams(selector.dataset.select)) });
});
document.addEventListener("DOMContentLoaded", () => {
  localizeTimes(document.body);
  if ("autoRefresh" in document.body.dataset) refresher.start();
});

