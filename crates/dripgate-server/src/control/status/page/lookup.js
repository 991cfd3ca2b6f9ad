// Looks up a caller, and keeps the answer current for as long as the fields stay as they are.

import { ask } from "./api.js";
import { controls } from "./controls.js";
import { byId, element, offer, onSubmit, shadowTag, show } from "./dom.js";

const REFRESH_MILLISECONDS = 2000;
/** The class of each standing, in the order in which they are listed. */
const STANDINGS = {
  blocked: "refused",
  banned: "refused",
  refused: "refused",
  would_refuse: "shadow",
  exempt: "good",
  allowed: "allowed",
};
const NO_TIER = " ";

let rules = [];
/** The question on show. An answer to any other is dropped. */
let current = null;
let timer;

function rank({ standing, in_use }) {
  return 2 * Object.keys(STANDINGS).indexOf(standing) + (in_use ? 0 : 1);
}

function entry(bucket, query) {
  const rule = rules.find(({ name }) => name === bucket.rule);
  const tag = rule?.shadow && shadowTag();
  const who = element(
    "p",
    "",
    element("b", "", bucket.rule),
    tag,
    " ",
    element("bdi", "", bucket.name),
  );
  const standing = element("b", STANDINGS[bucket.standing], bucket.summary);
  const limits = bucket.limits.map(({ summary }) => element("p", "", summary));
  const notes = bucket.notes.map((note) => element("p", "quiet", note.replace(" (--tier)", "")));
  const report = (text) => current?.query === query && refresh(query, text);
  const parts = [element("div", "", who, standing), element("div", "", limits, notes)];
  return element("div", "entry", parts, rule && controls({ bucket, rule, query, report }));
}

async function refresh(query, change) {
  clearTimeout(timer);
  const asking = { query };
  current = asking;
  if (change) show(byId("change-note"), change);
  const { buckets = [], message } = await ask("status/inspect", query).catch((error) => error);
  if (current !== asking) return;
  buckets.sort((a, b) => rank(a) - rank(b));
  show(byId("look-up-note"), message);
  show(
    byId("buckets"),
    buckets.map((bucket) => entry(bucket, query)),
  );
  timer = setTimeout(refresh, REFRESH_MILLISECONDS, query);
}

export function clearLookUp() {
  clearTimeout(timer);
  current = null;
  for (const id of ["look-up-note", "change-note", "buckets"]) show(byId(id));
}

function lookUp() {
  const [typed, rule, tier] = ["key", "rule", "tier"].map((id) => byId(id).value);
  clearLookUp();
  refresh({ typed, rule: rule || null, tier: tier.trim() || null, no_tier: tier === NO_TIER });
}

/** Looks up the caller that the page's address names. What is typed never goes there: it may be a secret. */
export function followLink() {
  const linked = new URLSearchParams(location.hash.slice(1));
  if (!linked.has("key")) return;
  byId("key").value = linked.get("key");
  byId("rule").value = rules.find(({ name }) => name === linked.get("rule"))?.name ?? "";
  byId("tier").value = "";
  byId("look-up").scrollIntoView({ block: "center" });
  lookUp();
}

/** A caller's name, as a link to its look-up unless its key is withheld. */
export function callerLink({ key, name }, rule = "") {
  const text = element("bdi", "", name);
  if (key === null || name.includes("(API-key:")) return text;
  const href = `#${new URLSearchParams({ key: name, rule })}`;
  const onclick = () => {
    if (location.hash === href) followLink();
  };
  return Object.assign(element("a", "", text), { href, onclick });
}

export function offerRules(inForce) {
  rules = inForce;
  const pairs = (names) => [...new Set(names)].map((name) => [name, name]);
  offer(byId("rule"), [["", "every rule"], ...pairs(rules.map(({ name }) => name))]);
  offer(byId("tier"), [
    ["", "as known"],
    [NO_TIER, "none"],
    ...pairs(rules.flatMap((it) => it.tiers)),
  ]);
}

onSubmit(byId("look-up"), lookUp);
addEventListener("hashchange", followLink);
byId("look-up").addEventListener("input", ({ target }) => {
  if (location.hash) history.replaceState(null, "", location.pathname);
  if (current && target !== byId("key")) lookUp();
  else clearLookUp();
});
