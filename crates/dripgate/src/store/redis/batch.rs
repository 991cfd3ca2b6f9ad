//! Sends a batch of jobs in one round trip, and tells each what became of it.

use redis::{ServerError, Value};

use super::connect::{Connection, describe, refusal_code};
use super::job::{Job, JobResult, Obstacle};
use super::plan::{self, ScriptCall};
use super::settings::Address;
use crate::error::{Error, Result};

/// What a batch's replies say about the node.
#[derive(Default)]
pub(super) struct Report {
    /// The node refused work, so the topology may have changed.
    pub(super) troubled: bool,
    /// The node has become a replica. A new connection may lead to its successor.
    pub(super) demoted: Option<Error>,
    pub(super) has_written: bool,
    /// The node takes no writes, as when it is full.
    pub(super) refusal: Option<Error>,
}

/// Fails, and fails every job, if the connection does or if Redis takes longer than `deadline`.
pub(super) async fn send(
    mut connection: Connection,
    jobs: Vec<Job>,
    deadline: std::time::Duration,
) -> Result<Report> {
    let mut calls = plan::group(&jobs);
    let mut pipeline = redis::Pipeline::with_capacity(calls.len());
    calls.iter_mut().for_each(|call| call.write(&jobs, &mut pipeline));

    let address = connection.address.clone();
    let replies = match super::connect::within(deadline, &address, connection.send(&pipeline)).await
    {
        Ok(replies) => replies,
        Err(error) => {
            jobs.into_iter().for_each(|job| job.finish(JobResult::Failed(error.clone())));
            return Err(error);
        }
    };

    let mut report = Report::default();
    let mut results: Vec<_> = jobs.iter().map(|_| None).collect();
    let mut replies = replies.into_iter();
    for call in &calls {
        match replies.nth(call.is_asking(&jobs).into()) {
            Some(Value::ServerError(error)) => {
                let refusal = classify(error, call, &address, &mut report);
                for job in call.job_numbers() {
                    results[job] =
                        Some(refusal.clone().map_or_else(JobResult::Failed, JobResult::NotRun));
                }
            }
            reply => {
                let values = reply.as_ref().and_then(Value::as_sequence).unwrap_or_default();
                call.answer(&jobs, values, |job, result| results[job] = Some(result));
            }
        }
    }
    report.has_written = results.iter().flatten().any(|result| {
        matches!(result, JobResult::Done(reply) if reply.outcomes.iter().any(|it| it.wrote))
    });
    let answered = jobs.into_iter().zip(results);
    answered.filter_map(|(job, result)| Some((job, result?))).for_each(|(job, v)| job.finish(v));
    Ok(report)
}

/// The obstacle, if the error proves that the script changed nothing and sending it again can help.
fn classify(
    error: ServerError,
    call: &ScriptCall,
    node: &Address,
    report: &mut Report,
) -> Result<Obstacle> {
    let details = error.details().unwrap_or_default();
    let target = || {
        let (host, port) = details.split(' ').nth(1)?.rsplit_once(':')?;
        Some(node.peer(host.trim_matches(['[', ']']), port.parse().ok()?))
    };
    let obstacle = match error.code() {
        "NOSCRIPT" => Some(Obstacle::NoScript),
        "MOVED" => target().map(Obstacle::Moved),
        // Of several keys, some may still be here. The new node would start second copies of them.
        "ASK" if call.key_count() == 1 => target().map(Obstacle::Ask),
        "ASK" | "TRYAGAIN" => Some(Obstacle::Migrating),
        "CROSSSLOT" => Some(Obstacle::CrossSlot),
        _ => None,
    };
    if let Some(obstacle) = obstacle {
        return Ok(obstacle);
    }
    let error = error.into();
    let (code, error) = (refusal_code(&error), describe(node, &error));
    report.troubled = true;
    match code {
        Some("READONLY") => Ok(Obstacle::Down(report.demoted.insert(error).clone())),
        Some(_) => Err(report.refusal.insert(error).clone().unapplied()),
        None => Err(error),
    }
}
