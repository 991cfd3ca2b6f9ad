// A card for each rule, with those that refuse first.

import { chart } from "./chart.js";
import { button, byId, count, element, figure, shadowTag, show } from "./dom.js";
import { spans, totalOf } from "./history.js";
import { SERVER } from "./metrics.js";

/** Rules that refuse are shown even past this. */
const RULES_SHOWN = 6;
const TURNED_AWAY = ["refused", "blocked", "failed", "shadow"];

let rules = [];
let showsAll = false;
/** When each rule that is refusing began to. The cards keep still if they go by this. */
let refusingSince = new Map();

function card({ name, shadow, limits }, spans) {
  const total = (series, label, className) =>
    figure(label, count(totalOf(name, series)), className);
  const ifAny = (series, ...rest) => totalOf(name, series) > 0 && total(series, ...rest);
  const figures = [
    total("allowed", "allowed since start", "allowed"),
    (shadow ? ifAny : total)("refused", "refused", "refused"),
    (shadow ? total : ifAny)("shadow", "would refuse", "shadow"),
    ifAny("blocked", "blocked", "refused"),
    // A shadow rule lets a request pass even then.
    ifAny("failed", shadow ? "not counted in an outage" : "503 in an outage", "failed"),
    ifAny("degraded", "decided without the store"),
  ];
  const heights = ({ rate }) => ({
    allowed: rate(name, "allowed"),
    refused: rate(name, "refused") + rate(name, "blocked"),
    shadow: rate(name, "shadow"),
    failed: shadow ? 0 : rate(name, "failed"),
  });
  const title = element("h3", "", name, shadow && shadowTag());
  const heading = element("div", "heading", title, element("p", "quiet", limits.join("; ")));
  const bars = chart(`Requests under ${name}`, spans, heights, (peak) => `peak ${count(peak)}/s`);
  const made = element("article", "card", heading, element("dl", "", figures), bars);
  made.dataset.rule = name;
  return made;
}

function noteRefusals(spans) {
  const began = ({ name }) => {
    const first = spans.find(({ rate }) => TURNED_AWAY.some((it) => rate?.(name, it) > 0));
    return first ? [[name, refusingSince.get(name) ?? first.to]] : [];
  };
  refusingSince = new Map(rules.flatMap(began));
}

/** The latest to begin refusing, then any that ever refused, then any with traffic. */
function order(a, b) {
  const marks = ({ name, shadow }) => [
    refusingSince.has(name) && !shadow,
    refusingSince.get(name) ?? 0,
    TURNED_AWAY.some((series) => totalOf(name, series) > 0),
    totalOf(name, "allowed") > 0,
  ];
  const ofA = marks(a);
  return marks(b).reduce((first, mark, index) => first || mark - ofA[index], 0);
}

export function showRules(inForce = rules) {
  rules = inForce;
  const [minute, filter] = [spans(), byId("filter").value.trim().toLowerCase()];
  noteRefusals(minute);
  const matching = rules.filter(({ name }) => name.toLowerCase().includes(filter)).sort(order);
  const isShown = ({ name }, index) => showsAll || index < RULES_SHOWN || refusingSince.has(name);
  const shown = matching.filter(isShown);
  show(
    byId("rules"),
    shown.map((rule) => card(rule, minute)),
  );
  const blocked = totalOf(SERVER, "blocked");
  show(
    byId("blocked"),
    blocked > 0 && `Blocks on every rule have refused ${count(blocked)} requests.`,
  );
  const toggle = () => {
    showsAll = !showsAll;
    showRules();
  };
  const more = showsAll ? "Show fewer rules" : `Show all ${count(matching.length)} rules`;
  show(
    byId("more-rules"),
    matching.length === 0 && "No rule has that in its name.",
    (showsAll || shown.length < matching.length) && button(more, toggle),
  );
}

byId("filter").addEventListener("input", () => showRules());
