// Signing in and out, and what the token may do.

import { token } from "./api.js";
import { byId, onSubmit, show } from "./dom.js";

let access = { may_change: false };
/** A token has been typed, and the server is yet to judge it. */
let isOnTrial = false;
/** The token that it is to replace. */
let earlier = null;

export const mayChange = () => access.may_change;

function openForm(name, note) {
  show(byId("token-name"), name);
  show(byId("sign-in-note"), note);
  byId("sign-in").hidden = false;
  byId("token").focus();
}

/** Goes back to the earlier token after a wrong one for the admin, and says whether there is one. */
export function keepEarlierToken() {
  if (!isOnTrial || !earlier) return false;
  token.set(earlier);
  isOnTrial = false;
  openForm("Admin token", "That is not the admin token.");
  return true;
}

export function askForToken() {
  const note = isOnTrial ? "That is not the token." : "The token is no longer valid.";
  openForm("Control token or admin token", token.get() ? note : "");
  token.forget();
  isOnTrial = false;
  show(byId("access"));
  byId("become-admin").hidden = byId("sign-out").hidden = true;
}

function describe() {
  if (access.may_change) return "You may look and make changes.";
  if (access.has_admin_token) return "You may only look. Changes need the admin token.";
  return "You may only look. For changes, start the server with an admin token.";
}

export function showAccess(granted) {
  access = granted;
  // With no control token, the server lets any token look.
  if (!access.needs_token && !access.may_change && token.get()) {
    token.forget();
    if (isOnTrial) openForm("Admin token", "That is not the admin token.");
  }
  isOnTrial = false;
  show(byId("access"), describe());
  byId("become-admin").hidden = access.may_change || !access.has_admin_token;
  byId("sign-out").hidden = !token.get();
}

export function onSignIn(act) {
  onSubmit(byId("sign-in"), () => {
    if (!isOnTrial) earlier = token.get();
    token.set(byId("token").value);
    isOnTrial = true;
    byId("sign-in").reset();
    byId("sign-in").hidden = true;
    act();
  });
}

byId("become-admin").onclick = () => openForm("Admin token", "");

byId("sign-out").onclick = () => {
  token.forget();
  // Loading the page again leaves nothing of what the token showed.
  history.replaceState(null, "", location.pathname);
  location.reload();
};
