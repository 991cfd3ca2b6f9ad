//! A report for the terminal.

use std::time::Duration;

use indicatif::HumanCount;
use jiff::Timestamp;

use super::report::{Report, RuleReport};
use super::suggest::Suggestion;
use super::timeline::Slice;
use crate::commands::output::Table;
use crate::text::{counted, length, listed};

const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(super) fn display(report: &Report) -> Table {
    let (mut table, totals) = (Table::default(), &report.totals);
    let (from, to) = (time(report.from), time(report.to));
    table.line(format!("{} from {from} to {to} UTC", counted(totals.requests, "request")));
    table.line(format!(
        "{} refused, {} skipped",
        share(totals.refused, totals.requests),
        counted(report.skipped, "line")
    ));
    for (count, what) in [
        (totals.would_refuse, "more would be refused by shadow rules"),
        (totals.rejected, "rejected for a block, an ambiguous key or an overlong path"),
        (totals.unmatched, "under no rule"),
    ] {
        if count > 0 {
            table.line(format!("{} {what}", share(count, totals.requests)));
        }
    }
    report.notes.iter().for_each(|note| table.line(note));
    for rule in &report.rules {
        table.line("");
        display_rule(rule, Duration::from_secs(report.slice_seconds), &mut table);
    }
    for lines in &report.skipped_lines {
        table.line("");
        let each = if lines.count == 1 { "which" } else { "each of which" };
        let phrase = lines.reason.phrase();
        table.line(format!("Skipped {}, {each} {phrase}:", counted(lines.count, "line")));
        for sample in &lines.samples {
            table.line(format!("  {}:{}: {}", sample.file, sample.line, sample.text));
        }
    }
    table
}

fn display_rule(rule: &RuleReport, slice: Duration, table: &mut Table) {
    let name = &rule.name;
    let verb = if rule.shadow { "in shadow, would have refused" } else { "refused" };
    table.line(match rule.requests {
        0 => format!("{name}: no requests"),
        requests => format!(
            "{name}: {verb} {} of {}, from {} of {}",
            share(rule.refused, requests),
            counted(requests, "request"),
            share(rule.refused_clients, rule.clients),
            counted(rule.clients, "client"),
        ),
    });
    for (count, what) in
        [(rule.banned, "refused under a ban"), (rule.delayed, "delayed in a queue")]
    {
        if count > 0 {
            table.line(format!("  {} {what}.", counted(count, "request")));
        }
    }
    rule.notes.iter().for_each(|note| table.line(format!("  {note}")));
    if rule.requests > 0 {
        table.line("");
        chart("requests", &rule.timeline, |it| it.requests, slice, table);
        chart("refused", &rule.timeline, |it| it.refused, slice, table);
    }
    display_clients(rule, table);
    display_suggestions(&rule.suggestions, table);
}

fn chart(
    name: &str,
    slices: &[Slice],
    value: fn(&Slice) -> u64,
    width: Duration,
    table: &mut Table,
) {
    // In reverse, so that the first of equal peaks is named.
    let Some(peak) = slices.iter().rev().max_by_key(|it| value(it)).filter(|it| value(it) > 0)
    else {
        return;
    };
    let height = |slice| (value(slice) * (BARS.len() as u64 - 1)).div_ceil(value(peak));
    let bars: String = slices.iter().map(|slice| BARS[height(slice) as usize]).collect();
    let peak =
        format!("peak {} in {} from {}", HumanCount(value(peak)), length(width), time(peak.start));
    table.line(format!("  {name:8}  {bars}  {peak}"));
}

fn display_clients(rule: &RuleReport, table: &mut Table) {
    if rule.most_refused.is_empty() {
        return;
    }
    table.line("");
    table.row(&[&"  client", &"  refused", &" requests", &"first refused", &"last refused"]);
    for client in &rule.most_refused {
        let [refused, requests] =
            [client.refused, client.requests].map(|n| format!("{:>9}", HumanCount(n).to_string()));
        let (first, last) = (time(client.first_refused), time(client.last_refused));
        table.row(&[&format!("  {}", client.key), &refused, &requests, &first, &last]);
    }
    let others = rule.refused_clients - rule.most_refused.len() as u64;
    if others > 0 {
        table.line(format!("  and {} more; --top shows them", HumanCount(others)));
    }
}

fn display_suggestions(suggestions: &[Suggestion], table: &mut Table) {
    if suggestions.is_empty() {
        return;
    }
    table.line("");
    table.line("  The smallest limit that would have left untouched:");
    table.row(&[&"  limit", &"99% of clients", &"99.9%", &"all", &"now"]);
    for Suggestion { limit, current, untouched } in suggestions {
        let [most, nearly_all, all] =
            untouched.each_ref().map(|it| it.setting.as_deref().unwrap_or("none"));
        table.row(&[&format!("  {limit}"), &most, &nearly_all, &all, current]);
    }
    for Suggestion { limit, untouched: [.., all], .. } in suggestions {
        if let Some(client) = &all.set_by {
            table.line(format!("  Under {limit}, the figure for all is set by {client}."));
        }
    }
    let blurred = suggestions[0].untouched.iter().filter(|size| size.too_few_clients);
    let shares = listed(blurred.map(|size| format!("{}%", size.percent)), " or ");
    if !shares.is_empty() {
        table.line(format!("  There are too few clients for {shares} to leave out even one."));
    }
}

fn time(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}

/// `12 (0.4%)`. Only none reads as 0%, and only all as 100%.
fn share(part: u64, whole: u64) -> String {
    let percent = match 100.0 * part as f64 / whole as f64 {
        _ if part == 0 => return "0".to_owned(),
        ..0.1 => "<0.1".to_owned(),
        percent if part < whole => format!("{:.1}", percent.min(99.9)),
        _ => "100".to_owned(),
    };
    format!("{} ({percent}%)", HumanCount(part))
}
