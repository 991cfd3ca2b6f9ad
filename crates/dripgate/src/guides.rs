//! Compiles and runs the Rust snippets of the README and the manual.
#![cfg(all(
    feature = "actix",
    feature = "axum",
    feature = "metering",
    feature = "redis",
    feature = "reqwest",
    feature = "serde"
))]

macro_rules! pages {
    ($($page:ident: $path:literal),+ $(,)?) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        mod $page {}
    )+};
}

pages! {
    readme: "README.md",
    exceptions: "docs/exceptions.md",
    library: "docs/library.md",
    middleware: "docs/middleware.md",
    model_apis: "docs/model-apis.md",
    redis: "docs/redis.md",
    rules: "docs/rules.md",
}
