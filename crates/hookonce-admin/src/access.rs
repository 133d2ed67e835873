//! Authentication and authorization on the admin listener.

use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use hookonce_core::settings::Secret;
use hookonce_engine::bad_tokens::Credential;

use crate::{AdminState, ApiError, session};

/// The access level that an operation requires. The admin token grants every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessLevel {
    /// Read-only operations, which `read_token` also grants.
    Read,
    Write,
    /// `/out`, contacts and `pull`, which `app_token` also grants.
    App,
}

impl AdminState {
    /// Checks that the caller has `access`, and returns a handle whose store records the caller as the actor.
    pub(crate) async fn authorize_request(
        &self,
        headers: &HeaderMap,
        access: AccessLevel,
    ) -> Result<AdminState, ApiError> {
        let bearer = get_header_text(headers, header::AUTHORIZATION).split_once(' ');
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let is_presented = |token: &Secret| match bearer {
            Some((_, presented)) => token.is_equal_to(presented.trim().as_bytes()),
            None => session::is_logged_in(headers, token),
        };
        let forbidden = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        match self.find_token(is_presented) {
            Some((_, granted)) if granted == AccessLevel::Write || granted == access => {}
            Some((_, AccessLevel::App)) => {
                return forbidden("`app_token` opens only /out, contacts and pull");
            }
            Some(_) => return forbidden("`read_token` only looks; this needs the admin token"),
            None => {
                let credential = match bearer {
                    Some(_) => Some(Credential::Bearer),
                    None => session::has_credentials(headers).then_some(Credential::Session),
                };
                if let Some(credential) = credential {
                    self.engine.throttle_bad_token(credential).await;
                }
                let message = "send the admin token as `Authorization: Bearer …`";
                return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
            }
        }
        let actor = match bearer {
            None => "console",
            _ if get_header_text(headers, header::USER_AGENT).starts_with("hookonce/") => {
                "command line"
            }
            _ => "api",
        };
        Ok(AdminState { store: self.store.with_actor(actor), ..self.clone() })
    }

    /// Returns the first active token that satisfies `is_presented`, with its access level.
    pub(crate) fn find_token(
        &self,
        is_presented: impl Fn(&Secret) -> bool,
    ) -> Option<(Secret, AccessLevel)> {
        let server_settings = &self.engine.settings().server;
        let tokens = [
            (
                server_settings.admin_token.as_ref().or(self.generated_token.as_ref()),
                AccessLevel::Write,
            ),
            (server_settings.app_token.as_ref(), AccessLevel::App),
            (server_settings.read_token.as_ref(), AccessLevel::Read),
        ];
        let match_token = |(token, access): (Option<&Secret>, _)| {
            Some((token.filter(|token| is_presented(token))?.clone(), access))
        };
        tokens.into_iter().find_map(match_token)
    }
}

/// Empty if the header is absent or is not text.
pub fn get_header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
