// The entry point: sign-in, and routing by URL fragment.

import { renderAnalysisView } from "./analysis.js";
import * as api from "./api.js";
import { clearCollectionCache } from "./changes.js";
import { renderDataView } from "./data.js";
import { closeDialogs, openDialog } from "./dialogs.js";
import { createAlert, createElement, createField, createLink, setChildren } from "./dom.js";
import { createForm } from "./forms.js";
import { renderJobsView } from "./jobs.js";
import { renderResultView } from "./result.js";
import { renderResultsView } from "./results.js";
import { renderServerView } from "./server.js";
import * as session from "./session.js";
import { clearAllUploads, clearStoredUploads, createUploadPanel, hasUnstoredUploads } from "./upload-panel.js";
import { interruptUploads } from "./upload-queue.js";

const VIEWS = {
  data: renderDataView,
  analyse: renderAnalysisView,
  jobs: renderJobsView,
  results: (route) => (route.id ? renderResultView(route) : renderResultsView(route)),
  server: renderServerView,
};
const [main, nav, footer, notices] = ["main", "nav", "footer", "#notices"].map((selector) => /** @type {HTMLElement} */ (document.querySelector(selector)));
let navigationController = new AbortController();

/** Aborts the current view, and returns the abort signal of the next. */
function startNavigation() {
  navigationController.abort();
  navigationController = new AbortController();
  closeDialogs();
  clearCollectionCache();
  clearStoredUploads();
  // The previous view stays displayed until the next one loads, and must not accept input.
  main.inert = true;
  return navigationController.signal;
}

function showView(content) {
  main.inert = false;
  setChildren(main, content).focus({ preventScroll: true });
  scrollTo(0, 0);
  document.title = `${main.querySelector("h1").textContent} – Cinevox`;
}

async function renderRoute() {
  const signal = startNavigation();
  const [path, query] = location.hash.slice(2).split(/\?(.*)/);
  const [requestedView, id] = path.split(/\/(.*)/);
  const viewName = Object.hasOwn(VIEWS, requestedView) ? requestedView : "results";
  for (const tab of nav.querySelectorAll("a")) {
    tab.ariaCurrent = tab.hash === `#/${viewName}` ? "page" : null;
    tab.hidden = "requiresWrite" in tab.dataset && !session.canWrite();
  }
  let content;
  try {
    content = await VIEWS[viewName]({ id: id ? encodeURIComponent(decodeURIComponent(id)) : undefined, query: new URLSearchParams(query), signal });
  } catch (error) {
    const retryButton = createElement("button", { onclick: renderRoute }, "Try again");
    content = [createElement("h1", {}, error.status === 404 ? "Not found" : "Error"), createAlert(error.message), createElement("div", { class: "row" }, retryButton, createLink("#/results", "All results"))];
  }
  if (signal.aborted) return;
  nav.hidden = footer.hidden = false;
  showView(content);
}

function renderSignInForm(errorMessage) {
  startNavigation();
  interruptUploads();
  notices.replaceChildren();
  const keyInput = createElement("input", { type: "password", required: true, autocomplete: "current-password" });
  const hint = "Open the link that “cinevox serve” prints, or paste the file api-key from its data directory. On a shared server, ask its administrator.";
  const onSubmit = () => session.signIn(keyInput.value.trim()).then(renderRoute);
  const form = createForm({ header: createField("API key", keyInput, hint), controls: [], primaryNames: [], submitLabel: "Sign in", onSubmit });
  setChildren(form.querySelector("[role=alert]"), errorMessage);
  showView(createElement("section", { class: "narrow" }, createElement("h1", {}, "Sign in"), form));
  nav.hidden = footer.hidden = true;
  keyInput.focus();
}

async function startSession() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) history.replaceState(null, "", "#/results");
  if (!token && !api.getApiKey()) return renderSignInForm();
  try {
    await session.signIn(token ?? undefined);
  } catch (error) {
    return token && api.getApiKey() ? startSession() : renderSignInForm(error.message);
  }
  await renderRoute();
}

function signOut() {
  clearAllUploads();
  session.signOut();
  renderSignInForm();
}

const confirmSignOut = () => openDialog({ title: "Sign out, and discard the uploads that are not stored?", submitLabel: "Sign out", isDestructive: true, onSubmit: signOut });

document.getElementById("sign-out").onclick = () => (hasUnstoredUploads() ? confirmSignOut() : signOut());
footer.append(createUploadPanel());
addEventListener("hashchange", () => (nav.hidden || location.hash.startsWith("#token=") ? startSession() : renderRoute()));
session.watchSession({ onSignIn: startSession, onSignOut: renderSignInForm });
startSession();
