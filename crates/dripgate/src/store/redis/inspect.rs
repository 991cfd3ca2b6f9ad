//! Checks at the start that a server suits us.

use std::collections::BTreeSet;

use super::connect::{
    Connection, command, field, has_code, is_forbidden, is_unsupported, lacks_permission,
    unavailable, within,
};
use super::settings::{Address, Settings};
use super::topology::Layout;
use super::trial;
use crate::error::{Error, Result};

/// Fails if the user lacks a permission, or the server is a replica or cannot run the scripts. Gives a
/// warning if Redis may evict our keys.
pub(super) async fn inspect(
    settings: &Settings,
    address: &Address,
    layout: &Layout,
) -> Result<Option<String>> {
    let key = &layout.probe_key(address, &settings.prefix);
    within(settings.connect_timeout(), address, async {
        let mut connection = Connection::to_node(settings, address).await?;
        check_permissions(&mut connection, &settings.prefix, key, layout).await?;
        trial::with_writes(&connection, settings, key).await?.fault.map_or(Ok(()), Err)?;
        if matches!(layout, Layout::Proxy(_)) {
            return Ok(None);
        }
        eviction_warning(&mut connection).await
    })
    .await
}

/// Tries every command on a key that does not exist, so that none of them writes. Redis checks
/// permissions first, so any other error means that the command is allowed.
async fn check_permissions(
    connection: &mut Connection,
    prefix: &str,
    key: &str,
    layout: &Layout,
) -> Result<()> {
    let (harmless, time): (&[&str], &[&str]) = (&["get", key], &["time"]);
    let trials: [&[&str]; 12] = [
        &["eval", "return 1", "1", key],
        &["evalsha", "e0e1f9fabfc9d4800c877a703b823ac0578ff8db", "1", key],
        if matches!(layout, Layout::Proxy(_)) { harmless } else { time },
        &["get", key],
        &["mget", key],
        &["strlen", key],
        &["getrange", key, "0", "0"],
        &["set", key, "", "XX"],
        &["setrange", key, "0", ""],
        &["pexpire", key, "1"],
        &["del", key],
        if matches!(layout, Layout::Cluster(_)) { &["asking"] } else { harmless },
    ];
    let replies = connection.ask(trials.map(command)).await?;
    let forbidden = trials.iter().zip(&replies).filter(|(_, reply)| is_forbidden(reply));
    let missing: BTreeSet<_> = forbidden
        .map(|(words, reply)| match reply {
            Err(error) if error.to_string().contains("to access") => format!("~{prefix}*"),
            _ => format!("+{}", words[0]),
        })
        .collect();
    if !missing.is_empty() {
        return Err(lacks_permission(&connection.address, &Vec::from_iter(missing).join(" ")));
    }
    // Scripts may be able to call TIME where clients cannot. A Cluster with no ASKING never says ASK.
    let unknown = trials.iter().zip(&replies).find(|(words, reply)| {
        !matches!(words[0], "time" | "asking") && reply.as_ref().is_err_and(is_unsupported)
    });
    if let Some((words, Err(error))) = unknown {
        let (address, name) = (&connection.address, words[0].to_ascii_uppercase());
        return Err(Error::invalid(format!("Redis at {address} does not run {name}: {error}")));
    }
    if replies.iter().any(|reply| has_code(reply, "READONLY")) {
        return Err(unavailable(
            &connection.address,
            "it is a replica, and limits need the primary",
        ));
    }
    Ok(())
}

/// Managed services often forbid CONFIG, and a user may lack INFO too. Then nothing is said.
async fn eviction_warning(connection: &mut Connection) -> Result<Option<String>> {
    let questions = [command(&["CONFIG", "GET", "maxmemory-policy"]), command(&["INFO", "memory"])];
    let [config, info] = connection.ask(questions).await?;
    let from_config = config.ok().and_then(|reply| field(reply, "maxmemory-policy"));
    let from_info =
        || redis::from_redis_value::<redis::InfoDict>(info.ok()?).ok()?.get("maxmemory_policy");
    let evicting = from_config.or_else(from_info).filter(|policy| policy != "noeviction");
    Ok(evicting.map(|policy| {
        format!(
            "Redis at {} has maxmemory-policy {policy:?}, so when it is full it drops buckets and \
             their limits start again; set it to noeviction",
            connection.address
        )
    }))
}
