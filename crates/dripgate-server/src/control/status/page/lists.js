// The lists of callers: those refused most, and those who have used the most.

import { ask } from "./api.js";
import { byId, count, element, offer, onSubmit, quiet, shadowTag, show, table } from "./dom.js";
import { callerLink } from "./lookup.js";

/** Stops the reading of the store that is under way. */
let reading = new AbortController();

export function showMostRefused(clients) {
  const row = (client) => [
    callerLink(client, client.rule),
    [client.rule, client.shadow && [" ", shadowTag()]],
    element("span", client.shadow ? "shadow" : "", count(client.refused)),
  ];
  const list = table(["Client", "Rule", "At least"], clients.map(row));
  show(byId("most-refused"), clients.length > 0 ? list : quiet("Nobody has been refused."));
}

export function offerUsage(rules) {
  offer(
    byId("usage-rule"),
    rules.map(({ name }) => [name, name]),
  );
}

function ranking(rule, { name, callers, top }) {
  const row = (caller) => [
    [callerLink(caller, rule), caller.banned && [" ", element("span", "tag refused", "banned")]],
    `${count(caller.used)} of ${count(caller.capacity)}`,
  ];
  const title = element("h4", "", `${name}: ${count(callers)} caller${callers === 1 ? "" : "s"}`);
  return [title, top.length > 0 && table(["Client", "Used"], top.map(row))];
}

/** Only on demand, since it reads every key in the store. */
async function listUsage() {
  reading.abort();
  reading = new AbortController();
  const { signal } = reading;
  show(byId("usage"), quiet("Reading the store…"));
  const query = { rule: byId("usage-rule").value };
  const { rule, limits, message } = await ask("v1/usage", query, signal).catch((error) => error);
  if (signal.aborted) return;
  const time = quiet(`As of ${new Date().toLocaleTimeString()}.`);
  if (limits)
    show(
      byId("usage"),
      limits.map((limit) => ranking(rule, limit)),
      time,
    );
  else show(byId("usage"), element("p", "bad note", message));
}

/** Once the server or its store is back, an error from the time between no longer holds. */
export function retryUsage() {
  if (byId("usage").querySelector(".bad")) listUsage();
}

onSubmit(byId("list-usage"), listUsage);
byId("usage-rule").addEventListener("change", listUsage);
