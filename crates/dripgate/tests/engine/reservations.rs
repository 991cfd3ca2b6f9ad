use dripgate::{Algorithm, Bucket, Limit, MINUTE, Reservation, SECOND};
use pollster::block_on;

use crate::fixture::*;

fn reserve(bucket: &Bucket<'_>, estimate: u64) -> Reservation {
    bucket.blocking().reserve(estimate).unwrap()
}

#[test]
fn settling_lower_refunds_and_dropping_keeps_the_charge() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "100/min")]);
            let hold = reserve(&bucket, 60);
            std::thread::spawn(|| hold.blocking().settle(25).unwrap()).join().unwrap();
            assert_eq!(bucket.left(), 75);
            reserve(&bucket, 70).blocking().cancel().unwrap();
            drop(reserve(&bucket, 5));
            assert_eq!(bucket.left(), 70);
        }
    });
}

#[test]
fn settling_higher_is_a_debt_that_refills_pay_off() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("60/min")]);
        reserve(&bucket, 10).blocking().settle(200).unwrap();
        bucket.take(0).waits(140 * SECOND);
        f.clock.advance(140 * SECOND);
        bucket.take(1).waits(SECOND);
    });
}

#[test]
fn a_refused_reservation_settles_nothing() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/min")]);
        bucket.take(8).leaves(2);
        for settle in
            [|hold: Reservation| hold.blocking().settle(9), |h: Reservation| h.blocking().cancel()]
        {
            let refused = reserve(&bucket, 5);
            assert!(!refused.allowed());
            settle(refused).unwrap();
            assert_eq!(bucket.left(), 2);
        }
    });
}

#[test]
fn hoarded_reservations_cannot_be_cashed_in() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "10/min")]);
            let hoard = [(); 3].map(|()| {
                let hold = reserve(&bucket, 10);
                f.clock.advance(2 * MINUTE);
                hold
            });
            bucket.take(10).leaves(0);
            hoard.into_iter().for_each(|hold| hold.blocking().cancel().unwrap());
            assert_eq!(bucket.left(), 0, "{algorithm}");
        }
    });
}

#[test]
fn a_refund_goes_to_the_window_that_paid() {
    on_every_store(|f| {
        for (algorithm, left) in [
            (Algorithm::FixedWindow, 7),
            (Algorithm::SlidingLog, 7),
            (Algorithm::SlidingCounter, 7),
        ] {
            let bucket = f.bucket([limit(algorithm, "10/min")]);
            f.clock.advance(59 * SECOND);
            let hold = reserve(&bucket, 6);
            f.clock.advance(SECOND);
            assert!(bucket.take(3).allowed());
            hold.blocking().cancel().unwrap();
            assert_eq!(bucket.left(), left, "{algorithm}");
        }
    });
}

#[test]
fn one_policy_counts_both_calls_and_cost() {
    on_every_store(|f| {
        let requests = Limit::sliding_log("requests", 2, MINUTE).counts_calls();
        let bucket = f.bucket([requests, rate("100,000/min")]);
        let left = || {
            bucket.blocking().inspect().unwrap().iter().map(|l| l.remaining()).collect::<Vec<_>>()
        };
        reserve(&bucket, 5000).blocking().settle(0).unwrap();
        assert_eq!(left(), [1, 100_000]);
        reserve(&bucket, 5000).blocking().cancel().unwrap();
        reserve(&bucket, 5000).blocking().settle(7000).unwrap();
        assert_eq!(left(), [0, 93_000]);
        bucket.take(1).waits(MINUTE);
    });
}

#[test]
fn a_ticket_that_is_altered_spent_or_expired_redeems_nothing() {
    on_every_store(|f| {
        let policy = policy("api", rate("100/day"));
        let bucket = f.limiter.bucket(&policy, "key");
        let ticket = || block_on(reserve(&bucket, 10).into_ticket(MINUTE, "premium")).unwrap();
        let redeem = |ticket: &str| {
            let found = f.limiter.redeem(ticket, |b| (b.note == "premium").then(|| policy.clone()));
            block_on(found).unwrap()
        };
        let (first, second) = (ticket(), ticket());
        assert_ne!(first, second);
        for forged in ["", "zz", &first[2..], &first[..first.len() - 2], &format!("{first}00")] {
            assert!(redeem(forged).is_none());
        }
        redeem(&first).unwrap().blocking().settle(4).unwrap();
        assert!(redeem(&first).is_none());
        assert_eq!(bucket.left(), 86);
        f.clock.advance(MINUTE);
        assert!(redeem(&second).is_none());
    });
}
