// The dialogs that set and remove exceptions. Each tells `report` what was done.

import { ask, sentence } from "./api.js";
import { confirmChange, field, menu } from "./confirm.js";
import { element } from "./dom.js";

const REMOVALS = { block: "v1/unblock", tier: "v1/unset-tier", override: "v1/remove-override" };

const terms = (length, reason) => [
  field("For how long, such as 1h or 30d; empty for no end", "for", { value: length }),
  field("Reason, which the caller does not see", "reason", { maxLength: 500, value: reason ?? "" }),
];

async function set(path, values, report) {
  const given = Object.entries(values).filter(([, value]) => value !== "");
  const { exception, notes } = await ask(path, Object.fromEntries(given));
  report([`Now ${exception.summary}.`, ...notes.map(sentence)].join(" "));
}

/** A caller who is known by a whole key means nothing to another rule. */
function scope({ isOfRule }, rule) {
  const everywhere = isOfRule ? [] : [["", "every rule"]];
  return menu("Under", "rule", [...everywhere, [rule.name, `only ${rule.name}`]]);
}

const named = ({ name }) => element("bdi", "", name);
const BLOCKING = "Its requests get 403 on every instance that shares the store.";

export function block(caller, rule, report) {
  confirmChange({
    title: ["Block ", named(caller), "?"],
    effect: BLOCKING,
    fields: [scope(caller, rule), ...terms("1h")],
    verb: "Block",
    change: (values) => set("v1/block", { ...values, ...caller.whom }, report),
  });
}

export function blockAnyone(report) {
  const caller = { required: true, placeholder: "203.0.113.0/24", spellcheck: false };
  confirmChange({
    title: "Block a caller?",
    effect: BLOCKING,
    fields: [field("Address, range, user or API key", "typed", caller), ...terms("1h")],
    verb: "Block",
    change: (values) => set("v1/block", values, report),
  });
}

export function setTier(caller, rule, report) {
  const tiers = rule.tiers.map((tier) => [tier, tier]);
  confirmChange({
    title: ["Set the tier of ", named(caller), "?"],
    effect: "It replaces the tier that the caller's credentials give. Usage is kept.",
    fields: [menu("Tier", "tier", tiers), scope(caller, rule), ...terms("")],
    verb: "Set tier",
    change: (values) => set("v1/set-tier", { ...values, ...caller.whom }, report),
  });
}

/** The time until an exception ends, rounded up, or nothing if it never does. */
function timeLeft({ expires_at }) {
  if (!expires_at) return "";
  const minutes = Math.max(1, Math.ceil((Date.parse(expires_at) - Date.now()) / 60_000));
  if (minutes % 1440 === 0) return `${minutes / 1440}d`;
  return minutes % 60 === 0 || minutes > 1440 ? `${Math.ceil(minutes / 60)}h` : `${minutes}min`;
}

/** Whether an exception is for this very caller. A list adds `name=`, and a credential's spellings. */
function isFor(exception, { name, whom }) {
  const bare = (value = "") => value.replace(/^name=|(?<=^#\w+),.*/, "");
  const written = (values) => [values].flat().map(bare).join(" ");
  // The page never learns the digest of an API key that was looked up.
  const hasAsMany = [exception.caller].flat().length === whom.typed?.length;
  if (whom.typed) return hasAsMany && written(exception.caller).includes("#");
  return [name, written(whom.caller)].includes(written(exception.caller));
}

/** `earlier` is the override that applies now, if any. It may be a whole range's. */
export function override(caller, rule, report, earlier) {
  const stated = earlier?.limits ?? {};
  const limit = (name, index) => {
    const value = stated === "unlimited" ? stated : Object.hasOwn(stated, name) ? stated[name] : "";
    return field(`${name} (base: ${rule.limits[index]})`, `limit ${name}`, { value });
  };
  const isOwn = earlier && isFor(earlier, caller);
  const [length, reason] = isOwn ? [timeLeft(earlier), earlier.reason] : ["1d"];
  confirmChange({
    title: ["Override the limits of ", named(caller), ` under ${rule.name}?`],
    effect:
      "Write a rate such as 5000/min, or unlimited. A limit left empty is as the rules have it.",
    fields: [...rule.limit_names.map(limit), ...terms(length, reason)],
    verb: "Override",
    async change(values) {
      const typed = rule.limit_names.map((name) => [name, values[`limit ${name}`]]);
      const limits = Object.fromEntries(typed.filter(([, value]) => value));
      const whose = { ...(isOwn ? { caller: earlier.caller } : caller.whom), rule: rule.name };
      await set(
        "v1/override",
        { ...whose, limits, for: values.for, reason: values.reason },
        report,
      );
    },
  });
}

export function remove({ kind, caller, rule, summary }, report) {
  confirmChange({
    title: "Remove this exception?",
    effect: element("bdi", "", summary),
    verb: "Remove",
    async change() {
      const { exception, notes } = await ask(REMOVALS[kind], { caller, rule });
      const done = exception ? "The exception was removed." : "The exception was gone already.";
      report([done, ...notes.map(sentence)].join(" "));
    },
  });
}
