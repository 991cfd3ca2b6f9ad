//! How long one caller waits for two rules on a Cluster that is a millisecond away.

use std::time::Instant;

use dripgate::{Key, Policy};
use testkit::{Cluster, Proxy, wait_until};

use super::cases::ADDED_DELAY;
use super::{Flavor, connect_dripgate};
use crate::options::Options;
use crate::report::Target::AtMost;
use crate::report::{Scorecard, Table};

/// Each case's name, its second rule's rate and key, and whether its buckets may pay together.
type Case = (&'static str, &'static str, fn(usize) -> Key, bool);

const RATE: &str = "1,000,000/min";
const CASES: [Case; 3] = [
    ("the same key", "2,000,000/min", |caller| caller.into(), true),
    ("two keys", RATE, |caller| format!("tenant-{caller}").into(), true),
    ("a global key", "2,000,000/min", |_| Key::global(), false),
];

pub(super) fn run(options: &Options, scorecard: &mut Scorecard) {
    let name = |case: &Case| format!("Cluster, 1 ms away, 1 caller, 2 rules, {}", case.0);
    let cases: Vec<_> = CASES.iter().filter(|case| options.selects(&name(case))).collect();
    if cases.is_empty() {
        return;
    }
    let cluster = Cluster::start();
    let proxies: Vec<_> =
        cluster.primaries().into_iter().map(|node| (node, Proxy::start(node.address()))).collect();
    for (node, proxy) in &proxies {
        proxy.set_delay(ADDED_DELAY);
        node.run(&format!("CONFIG SET cluster-announce-port {}", proxy.address().port()));
    }
    wait_until("every node names the proxies", || {
        cluster.nodes().iter().all(|node| {
            let nodes: String = node.query("CLUSTER NODES");
            proxies.iter().all(|(_, proxy)| nodes.contains(&format!("{}@", proxy.address())))
        })
    });

    let mut table = Table::new(
        "Two rules on a distant Cluster",
        "Mean microseconds for a call. A bucket that is more widely shared pays after the other.",
        &["One rule", "Two rules", "Ratio (target)"],
    );
    let runtime = Flavor::CurrentThread.runtime();
    let limiter = runtime.block_on(connect_dripgate(&proxies[0].1.url()));
    let policy = |name, rate: &str| Policy::new(name, rate.parse()).expect("the rate is valid");
    for case @ (_, rate, key, may_overlap) in cases {
        let (first, second) = (policy("first", RATE), policy("second", rate));
        let rounds = options.alternate::<_, 2>(|rules| {
            let (start, mut calls) = (Instant::now(), 0);
            while start.elapsed() < options.duration() {
                let buckets = limiter.buckets().and(&first, calls % 100);
                let buckets =
                    if rules == 1 { buckets.and(&second, key(calls % 100)) } else { buckets };
                assert!(runtime.block_on(buckets.try_consume(1)).expect("Redis answers").allowed());
                calls += 1;
            }
            start.elapsed().as_secs_f64() * 1e6 / calls as f64
        });
        let [one, two] = rounds.map(|rounds| rounds.median(|micros| *micros));
        let ratio = match may_overlap {
            true => scorecard.hold(&name(case), "latency", two / one, AtMost(1.3)),
            false => format!("{:.2}x", two / one),
        };
        table.row(&name(case), &[format!("{one:.0}"), format!("{two:.0}"), ratio]);
    }
}
