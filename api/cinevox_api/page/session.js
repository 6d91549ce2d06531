// The signed-in session, which all tabs of one origin share through localStorage.

import * as api from "./api.js";

const COOKIE_STORAGE_NAME = "cinevox-cookie-name";
const VALIDATION_INTERVAL_MS = 10_000;
let role = null;

export const isAdmin = () => role === "admin";
export const canWrite = () => role === "write" || isAdmin();

/** `secret` is an API key or the token of a sign-in link. */
export async function signIn(secret = api.getApiKey()) {
  if (!/^[ -~]+$/.test(secret)) throw new Error("An API key contains only printable ASCII characters.");
  const login = await (await api.sendRequest("POST", "/login", undefined, secret)).json();
  localStorage.setItem(COOKIE_STORAGE_NAME, login.script_cookie);
  localStorage.setItem(api.API_KEY_STORAGE_NAME, login.key ?? secret);
  role = login.role;
}

/** Requires no server: the HttpOnly half of the cookie is invalid without the half that this deletes. */
export function signOut() {
  role = null;
  localStorage.removeItem(api.API_KEY_STORAGE_NAME);
  // biome-ignore lint/suspicious/noDocumentCookie: `cookieStore` requires HTTPS.
  document.cookie = `${localStorage.getItem(COOKIE_STORAGE_NAME)}=; Max-Age=0; Path=/; SameSite=Strict`;
}

/** Calls `onSignOut(message)` when the key is revoked or another tab signs out, and `onSignIn()` when another tab signs in. */
export function watchSession({ onSignIn, onSignOut }) {
  const endSession = (message) => {
    signOut();
    onSignOut(message);
  };
  // A 401 response dispatches `unauthorized`; other errors do not end the session.
  const validateKey = () => role && !document.hidden && api.fetchJson("/videos?limit=1").catch(() => {});
  api.authEvents.addEventListener("unauthorized", (event) => endSession(/** @type {ErrorEvent} */ (event).message));
  addEventListener("storage", ({ key }) => {
    if (key !== null && key !== api.API_KEY_STORAGE_NAME) return;
    if (api.getApiKey()) onSignIn();
    else endSession("You signed out in another tab.");
  });
  for (const type of ["focus", "visibilitychange"]) addEventListener(type, validateKey);
  setInterval(validateKey, VALIDATION_INTERVAL_MS);
}
