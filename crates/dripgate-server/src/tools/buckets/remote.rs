//! Has a running server show or mend a caller's buckets.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::caller::{Action, Caller, Standing};
use crate::config::Files;
use crate::net::{Origin, Protocol, parse_address};
use crate::tools::output::printable;

const DEFAULT_PORT: u16 = 8081;
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 64 << 20;

pub(super) async fn ask(
    control: Option<SocketAddr>,
    token_file: Option<&Path>,
    action: Action,
    caller: &Caller,
) -> Result<Standing> {
    let mut address = match (control, std::env::var("DRIPGATE_CONTROL")) {
        (Some(address), _) => address,
        (None, Ok(text)) => parse_address(&text).map_err(|it| anyhow!("DRIPGATE_CONTROL: {it}"))?,
        (None, Err(_)) => (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
    };
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let origin = Origin::new(&format!("http://{address}"), None, &mut Files::default())?;
    let mut request = Request::post(action.path())
        .header(HOST, origin.host_header())
        .header(CONTENT_TYPE, "application/json")
        .body(serde_json::to_string(caller)?)?;
    if let Some(token) = token(token_file)? {
        let bearer = HeaderValue::try_from(format!("Bearer {}", token.trim()));
        request.headers_mut().insert(AUTHORIZATION, bearer.context("the token is not one line")?);
    }
    let answer = tokio::time::timeout(PATIENCE, send(&origin, request)).await;
    let (status, body) = answer.map_err(Into::into).flatten().with_context(|| {
        format!(
            "no server answers at {address} (name one with --control, or give --rules and --redis)"
        )
    })?;
    let stranger = || format!("{address} answered {status}, and is not a control address");
    match status {
        StatusCode::OK => serde_json::from_slice(&body).ok().with_context(stranger),
        StatusCode::UNAUTHORIZED => {
            bail!(
                "the server at {address} needs its token: set DRIPGATE_TOKEN, or give --token-file"
            )
        }
        _ => {
            let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
            bail!("{}", printable(problem["detail"].as_str().with_context(stranger)?))
        }
    }
}

/// Found as the server finds its own. The admin token comes first, since it opens everything.
fn token(file: Option<&Path>) -> Result<Option<String>> {
    let read = |path: &Path| Files::default().read(path);
    let from_variable = |name: &str| match std::env::var_os(format!("{name}_FILE")) {
        Some(path) => Some(read(&PathBuf::from(path))),
        None => std::env::var(name).ok().map(Ok),
    };
    let variables = ["DRIPGATE_ADMIN_TOKEN", "DRIPGATE_TOKEN"];
    file.map(read).or_else(|| variables.into_iter().find_map(from_variable)).transpose()
}

async fn send(origin: &Origin, request: Request<String>) -> Result<(StatusCode, Bytes)> {
    let stream = origin.connect(Protocol::Http1).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|it| anyhow!(it))?;
    Ok((head.status, body.to_bytes()))
}
