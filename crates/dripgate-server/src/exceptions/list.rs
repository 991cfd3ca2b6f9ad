//! Lists the exceptions, and takes a list back in.

use dripgate::exceptions::{Caller, Exception};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::caller::check_labels;
use super::{Context, Record};
use crate::problem::Problem;

pub(crate) const LIST_PATH: &str = "/v1/exceptions";
pub(crate) const IMPORT_PATH: &str = "/v1/exceptions/import";

#[derive(Default)]
pub(crate) struct Query {
    /// A caller whom an exception covers, or a piece of its summary or its reason.
    pub(crate) search: Option<String>,
    pub(crate) top: Option<usize>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Listing {
    /// The newest first.
    pub(crate) exceptions: Vec<Record>,
    /// How many fit the search, even beyond `top`.
    pub(crate) total: usize,
    /// False if the store did not answer, so that this is only what the instance last knew.
    pub(crate) current: bool,
    pub(crate) notes: Vec<String>,
}

/// A listing serves as one.
#[derive(Deserialize, Serialize)]
pub(crate) struct Import {
    pub(crate) exceptions: Vec<Record>,
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct ImportReport {
    /// The others had expired, or were in force already.
    pub(crate) imported: usize,
    pub(crate) notes: Vec<String>,
}

impl Query {
    pub(crate) fn parse(query: &str) -> Result<Self, Problem> {
        let mut parsed = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let not_a_number = |_| Problem::bad_request("give a whole number").at("top");
            match &*name {
                "search" => parsed.search = Some(value.into_owned()),
                "top" => parsed.top = Some(value.parse().map_err(not_a_number)?),
                _ => return Err(Problem::bad_request("the query may have `search` and `top`")),
            }
        }
        Ok(parsed)
    }

    pub(crate) fn to_target(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.search.iter().map(|search| ("search", search)));
        query.extend_pairs(self.top.map(|top| ("top", top.to_string())));
        format!("{LIST_PATH}?{}", query.finish())
    }

    pub(crate) async fn run(&self, context: Context<'_>) -> Result<Listing, Problem> {
        let failure = context.exceptions().refresh().await.err();
        let stale =
            failure.iter().map(|it| format!("these are as this instance last saw them: {it}"));
        let notes = stale.chain(context.note_on_store()).collect();
        let search = self.search.as_deref().unwrap_or_default().trim();
        let callers = [context.typed_caller(&[search.to_owned()], None).ok(), search.parse().ok()];
        let (text, top) = (search.to_lowercase(), self.top.unwrap_or(usize::MAX));
        let (exceptions, rules) = (context.exceptions().clone(), context.rules.clone());
        // A long list must not hold up the requests on this thread.
        let listing = tokio::task::spawn_blocking(move || {
            let mut all = exceptions.list();
            all.retain(|it| text.is_empty() || fits(it, &text, &callers));
            let exceptions = all.iter().take(top).map(|it| Record::of(it, &rules)).collect();
            Listing { exceptions, total: all.len(), current: failure.is_none(), notes }
        });
        listing.await.map_err(|it| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, it.to_string()))
    }
}

fn fits(exception: &Exception, text: &str, callers: &[Option<Caller>]) -> bool {
    let (own, reason) = (exception.caller(), exception.reason().unwrap_or_default());
    callers.iter().flatten().any(|caller| own.covers(caller) || caller.covers(own))
        || format!("{exception} {reason}").to_lowercase().contains(text)
}

impl Import {
    /// Takes each caller just as it is written, which is right only for a listing.
    pub(crate) fn read(&self) -> Result<Vec<Exception>, Problem> {
        self.read_with(|values, _| {
            check_labels(values).and_then(|()| Ok(Caller::from_values(values)?))
        })
    }

    fn read_with(
        &self,
        read_caller: impl Fn(&[String], Option<&str>) -> Result<Caller, Problem>,
    ) -> Result<Vec<Exception>, Problem> {
        let read = |(position, record): (usize, &Record)| {
            record.to_exception(&read_caller).map_err(|problem| {
                let place = format!("exceptions[{position}]");
                Problem::bad_request(format!("{place}: {}", problem.detail())).at(place)
            })
        };
        self.exceptions.iter().enumerate().map(read).collect()
    }

    /// One that does not fit the rules is kept, since it may fit another instance's, or later ones.
    pub(crate) async fn run(&self, context: Context<'_>) -> Result<ImportReport, Problem> {
        let all = self.read_with(|values, rule| {
            context.caller(values, rule.and_then(|name| context.rules.get(name.trim())))
        })?;
        let unfit = all.iter().find_map(|it| Some((it, it.check(context.rules).err()?)));
        let unfit = unfit.map(|(it, why)| format!("not all fit the rules, such as `{it}`: {why}"));
        let imported = context.exceptions().import(all).await?;
        Ok(ImportReport {
            imported,
            notes: unfit.into_iter().chain(context.note_on_store()).collect(),
        })
    }
}
