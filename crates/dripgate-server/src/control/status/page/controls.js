// What can be done to a bucket that a look-up has found.

import { ask } from "./api.js";
import { callerOf } from "./caller.js";
import { block, override, remove, setTier } from "./changes.js";
import { confirmChange, field, menu } from "./confirm.js";
import { button, element } from "./dom.js";
import { mayChange } from "./session.js";

const UNDOING = { block: "Unblock", tier: "Unset tier", override: "Remove override" };

const whose = ({ name }) => (name === "*" ? "all callers" : element("bdi", "", name));

/** Repeats the look-up, but for this bucket alone. */
async function changeBucket(path, { bucket, query }, more) {
  const { buckets } = await ask(path, { ...query, rule: bucket.rule, only: bucket.key, ...more });
  if (buckets.length > 0) return buckets[0];
  throw Object.assign(new Error("That bucket is no longer in use."), { status: 404 });
}

function reset(found) {
  const { bucket, report } = found;
  confirmChange({
    title: ["Reset ", whose(bucket), ` under ${bucket.rule}?`],
    effect: "Its usage is forgotten and any ban is lifted. This cannot be undone.",
    verb: "Reset",
    async change() {
      await changeBucket("status/reset", found);
      report(`The bucket under ${bucket.rule} was reset.`);
    },
  });
}

function addTokens(found) {
  const { bucket, rule, report } = found;
  const tiers = [["", "none"], ...rule.tiers.map((tier) => [tier, tier])];
  confirmChange({
    title: ["Add tokens for ", whose(bucket), ` under ${bucket.rule}?`],
    effect: "Each limit takes them up to its capacity. A ban stays.",
    fields: [
      field("Tokens", "tokens", { type: "number", min: 1, max: 1e12, required: true }),
      tiers.length > 1 && menu("The caller's tier", "tier", tiers, bucket.tier),
    ],
    verb: "Add tokens",
    async change({ tokens, tier }) {
      const more = { tokens: Number(tokens), tier: tier || null, no_tier: !tier };
      const { limits } = await changeBucket("status/add", found, more);
      report(`Under ${bucket.rule}, ${limits.map((limit) => limit.summary).join("; ")}.`);
    },
  });
}

/** `found` has the `bucket`, its `rule`, the `query` that found it, and where to `report` a change. */
export function controls(found) {
  const { bucket, rule, query, report } = found;
  const caller = callerOf(bucket, rule, query.typed);
  const control = (text, act, fits = true) => fits && button(text, act, !mayChange());
  const isOne = bucket.key !== "*";
  const earlier = bucket.exceptions.find(({ kind }) => kind === "override");
  const undo = (it) => control(UNDOING[it.kind], () => remove(it, report));
  return element("p", "controls", [
    bucket.exceptions.map(undo),
    control("Reset", () => reset(found)),
    control("Add tokens", () => addTokens(found), bucket.limits.length > 0),
    control("Override", () => override(caller, rule, report, earlier)),
    control("Set tier", () => setTier(caller, rule, report), isOne && rule.tiers.length > 0),
    control("Block", () => block(caller, rule, report), isOne && bucket.standing !== "blocked"),
  ]);
}
