// Asks the server how it stands once a second, and has each part of the page show that.

import { ask } from "./api.js";
import { byId, show } from "./dom.js";
import { showExceptions } from "./exceptions.js";
import { record } from "./history.js";
import { offerUsage, retryUsage, showMostRefused } from "./lists.js";
import { clearLookUp, followLink, offerRules } from "./lookup.js";
import { showFailure, showHealth } from "./notices.js";
import { showRules } from "./rules.js";
import { askForToken, keepEarlierToken, onSignIn, showAccess } from "./session.js";
import { showFailures, showStore } from "./store.js";

const POLL_MILLISECONDS = 1000;
/** A frozen server keeps its connections open, so only silence gives it away. */
const PATIENCE_MILLISECONDS = 2500;

const main = document.querySelector("main");
let [latest, wasWell, timer, polls] = [null, true, 0, 0];

function showCharts() {
  showRules(latest.rules);
  showStore(latest.store);
  showFailures();
}

function showState(state) {
  latest = state;
  record(state);
  show(byId("version"), state.version);
  showAccess(state.access);
  showHealth(state);
  showCharts();
  showMostRefused(state.most_refused);
  showExceptions();
  offerRules(state.rules);
  offerUsage(state.rules);
  if (main.hidden) {
    main.hidden = false;
    followLink();
  }
}

function lock() {
  main.hidden = true;
  byId("confirm").close();
  clearLookUp();
  askForToken();
}

async function poll() {
  clearTimeout(timer);
  const [number, began] = [++polls, performance.now()];
  const patience = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const answer = await ask("status/state", undefined, patience).catch((error) => error);
  // Signing in has started another, with the new token.
  if (number !== polls) return;
  if (answer.status === 401 && keepEarlierToken()) return poll();
  const hasFailed = answer instanceof Error;
  if (hasFailed) showFailure(answer);
  if (answer.status === 401) return lock();
  timer = setTimeout(poll, began + POLL_MILLISECONDS - performance.now());
  main.classList.toggle("stale", hasFailed);
  if (!hasFailed) showState(answer);
  else if (latest) showCharts();
  const isWell = !hasFailed && !answer.store.degraded;
  if (isWell && !wasWell) retryUsage();
  wasWell = isWell;
}

onSignIn(poll);
poll();
