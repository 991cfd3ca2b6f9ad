//! A damaged value is either unreadable or gives sound answers, and what is made of it reads again.

#![no_main]

use dripgate::RateLimiter;
use fuzz::state::{Case, KEY, OneValue};

libfuzzer_sys::fuzz_target!(|case: Case| {
    let (value, clock) = case.stored();
    let limiter = RateLimiter::new(OneValue::holding(value)).with_clock(clock.clone());
    if let Err(error) = limiter.bucket(case.policy(), KEY).blocking().inspect() {
        return assert!(error.is_unreadable(), "{error}");
    }
    for (step, policy) in case.steps(&clock) {
        let answer = pollster::block_on(step.run(limiter.bucket(policy, KEY)));
        if let Some(decision) = answer.expect("a value that was readable stays so") {
            assert!(decision.remaining() <= decision.tightest().unwrap().capacity());
            assert!(decision.allowed() || decision.consumed() == 0);
            assert!(decision.allowed() || decision.retry_after().is_none_or(|it| !it.is_zero()));
        }
    }
});
