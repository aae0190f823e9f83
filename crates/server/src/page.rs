//! The chat page.

use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

use crate::app::Router;

/// The page may load nothing but its own files, call nothing but this server, and be framed by nobody. Its scripts cannot
/// turn a string into markup.
const POLICY: &str = "default-src 'self'; img-src blob: data:; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! scripts {
    ($($name:literal)*) => { [$((concat!("/", $name, ".js"), include_str!(concat!("../page/", $name, ".js")))),*] };
}

pub fn routes() -> Router {
    let file =
        |kind: &'static str, text| get(([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY)], text));
    let routes = Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("../page/index.html")))
        .route("/page.css", file("text/css; charset=utf-8", include_str!("../page/page.css")));
    let scripts = scripts!(
        "app" "attachments" "composer" "conversation" "dom" "highlight" "inline" "markdown" "problems" "sharing"
        "sidebar" "source" "store" "transcript"
    );
    scripts
        .into_iter()
        .fold(routes, |routes, (path, text)| routes.route(path, file("text/javascript; charset=utf-8", text)))
}
