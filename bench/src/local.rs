//! The `local` suite: a flood from exhausted keys, with the local first pass and without.

use std::cell::LazyCell;

use testkit::Redis;

use crate::options::Options;
use crate::redis::{Caller, Contender, Driver, RUNTIME, connect_dripgate};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Scorecard, Table, counted};
use crate::traffic::{self, Shape};

const CALLERS: usize = 100;

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Local first pass",
        "100 callers on exhausted keys and standalone Redis. Each cell reads on / off.",
        &["Thousand decisions/s", "Script calls per million decisions", "Ratio (target)"],
    );
    let redis = LazyCell::new(Redis::start);
    for keys in [100, 5_000] {
        let name = format!("Flood, {}", counted(keys, "key"));
        if !options.selects(&name) {
            continue;
        }
        redis.run("FLUSHALL");
        let limiter = RUNTIME.block_on(connect_dripgate(&redis.url()));
        let mut drivers = [limiter.clone().with_local_first_pass(), limiter].map(|limiter| {
            let shape = Shape::MostlyRefused;
            let contender = Contender::Dripgate(limiter, traffic::policy(&shape.allowances(1)));
            Driver::Tasks(Caller::team(contender, CALLERS, shape, options.size(keys)))
        });
        // A refusal is remembered for a second, so a shorter round would flatter the first pass.
        let duration = options.duration() * if options.smoke { 1 } else { 7 };
        let rounds = options.alternate::<_, 2>(|contender| {
            let before = script_calls(&redis);
            let sample = drivers[contender].run(duration);
            Shape::MostlyRefused.verify(sample.calls(), sample.admitted);
            (sample.per_second, (script_calls(&redis) - before) * 1e6 / sample.calls() as f64)
        });
        let [on, off] = rounds.map(|it| (it.median(|it| it.0), it.median(|it| it.1)));
        let speed = scorecard.hold(&name, "speed", on.0 / off.0, AtLeast(20.0));
        let calls = scorecard.hold(&name, "Redis calls", on.1 / off.1, AtMost(0.01));
        let cells = [
            format!("{:.0} / {:.0}", on.0 / 1e3, off.0 / 1e3),
            format!("{:.0} / {:.0}", on.1, off.1),
            format!("speed {speed}; calls {calls}"),
        ];
        table.row(&name, &cells);
    }
}

fn script_calls(redis: &Redis) -> f64 {
    let stats = redis.info("cmdstat_evalsha").unwrap_or_default();
    stats.split(['=', ',']).nth(1).map_or(0.0, |calls| calls.parse().expect("it is a count"))
}
