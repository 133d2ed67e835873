//! Hookonce's admin API and console.

mod access;
pub mod api;
mod browser_security;
mod console;
mod error;
mod operations;
mod session;

use std::sync::Arc;

use access::AccessLevel;
use api::reload::ReloadFuture;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use error::ApiError;
use hookonce_core::settings::Secret;
use hookonce_engine::{Engine, Listener};
use hookonce_store::Store;
use hyper_util::service::TowerToHyperService;
pub use session::build_login_link;

/// The state passed to every handler.
#[derive(Clone)]
pub struct AdminState {
    engine: Arc<Engine>,
    /// The engine's store, with this caller as the audit log's actor.
    store: Store,
    /// The generated admin token, used while `admin_token` is unset.
    generated_token: Option<Secret>,
    /// Reads the settings file again and applies it.
    reload: Arc<dyn Fn() -> ReloadFuture + Send + Sync>,
}

impl AdminState {
    pub fn new(
        engine: Arc<Engine>,
        generated_token: Option<Secret>,
        reload: impl Fn() -> ReloadFuture + Send + Sync + 'static,
    ) -> AdminState {
        AdminState {
            store: engine.store.clone(),
            engine,
            generated_token,
            reload: Arc::new(reload),
        }
    }

    /// Serves the admin listener until the gateway stops.
    pub async fn serve_listener(self, listener: Listener) {
        let stop = self.engine.stopping.clone();
        let router = Router::new()
            .route("/metrics", get(render_metrics))
            .merge(api::build_operations().into_router())
            .merge(session::build_router())
            .merge(console::build_router())
            .fallback(async || ApiError::not_found("there is no such path; see /api/openapi.json"))
            .layer(axum::middleware::from_fn_with_state(
                self.clone(),
                browser_security::enforce_browser_security,
            ))
            // A load balancer may probe with any `Host` header.
            .route("/healthz", get(async || "ok"))
            .route("/readyz", get(check_readiness))
            .with_state(self);
        hookonce_engine::serve_http(listener, TowerToHyperService::new(router), stop).await;
    }
}

async fn check_readiness(State(admin): State<AdminState>) -> (StatusCode, String) {
    match admin.engine.check_readiness().await {
        Ok(()) => (StatusCode::OK, "ready".into()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    }
}

async fn render_metrics(State(admin): State<AdminState>) -> impl IntoResponse {
    let text =
        admin.engine.metrics.render_openmetrics(&admin.engine.store, &admin.engine.health).await;
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
