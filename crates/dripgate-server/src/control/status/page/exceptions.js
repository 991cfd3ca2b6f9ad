// The list of exceptions, which only the admin token may read.

import { ask, sentence } from "./api.js";
import { blockAnyone, remove } from "./changes.js";
import { button, byId, count, element, quiet, show } from "./dom.js";
import { mayChange } from "./session.js";

const SHOWN = 20;
const REFRESH_MILLISECONDS = 3000;

let asked = -Infinity;
let isWaiting = false;

const time = (text) =>
  new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function report(text) {
  show(byId("exceptions-note"), text);
  list();
}

function entry(exception) {
  const { kind, summary, reason, problem, made_at, expires_at } = exception;
  const what = [
    element("p", kind === "block" ? "refused" : "", element("bdi", "", summary)),
    reason && element("p", "", reason),
    problem && element("p", "bad", sentence(problem)),
  ];
  const end = expires_at ? `until ${time(expires_at)}` : "with no end";
  const when = element("p", "quiet", `since ${time(made_at)}, ${end}`);
  const removal = button("Remove", () => remove(exception, report), false);
  return element("div", "entry", element("div", "", what), when, element("p", "controls", removal));
}

async function list() {
  const [search, began] = [byId("exceptions-filter").value.trim(), performance.now()];
  [asked, isWaiting] = [began, true];
  const path = `v1/exceptions?${new URLSearchParams({ search, top: SHOWN })}`;
  const { exceptions, total, notes, message } = await ask(path).catch((error) => error);
  if (asked !== began) return;
  isWaiting = false;
  if (!exceptions) return show(byId("exceptions"), element("p", "bad note", message));
  show(
    byId("exceptions"),
    exceptions.map(entry),
    total === 0 && quiet(search ? "None fits that." : "There are none."),
    total > SHOWN && quiet(`These are the newest ${SHOWN} of ${count(total)}.`),
    notes.map((note) => quiet(sentence(note))),
  );
}

export function showExceptions() {
  byId("exceptions-tools").hidden = !mayChange();
  if (!mayChange()) {
    [asked, isWaiting] = [-Infinity, false];
    show(
      byId("exceptions"),
      quiet("The list needs the admin token. A look-up shows a caller's own."),
    );
  } else if (!isWaiting && performance.now() - asked > REFRESH_MILLISECONDS) {
    list();
  }
}

byId("block-anyone").onclick = () => blockAnyone(report);
byId("exceptions-filter").addEventListener("input", () => report(""));
