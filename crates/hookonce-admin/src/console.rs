//! The console's static files. They contain no data: the page fetches all data from `/api`.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use crate::AdminState;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../console/", $name)))),*]
    };
}

const INDEX_HTML: &str = include_str!("../console/index.html");
const STATIC_FILES: &[(&str, &str)] = files![
    "actions.js",
    "api.js",
    "base.css",
    "charts.js",
    "deliveries.js",
    "dom.js",
    "events.js",
    "icon.svg",
    "json.js",
    "lists.js",
    "login.js",
    "main.js",
    "overview.js",
    "parts.css",
    "records.js",
    "search.js",
    "story.js",
    "tester.js",
    "views.css"
];

pub fn build_router() -> Router<AdminState> {
    let serve_file = |content_type, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, content_type)], text))
    };
    let page = Router::new().route("/", serve_file("text/html; charset=utf-8", INDEX_HTML));
    STATIC_FILES.iter().fold(page, |router, (name, text)| {
        let content_type = match name.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "image/svg+xml",
        };
        router.route(&format!("/console/{name}"), serve_file(content_type, text))
    })
}
