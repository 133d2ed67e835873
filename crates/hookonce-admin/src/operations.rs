//! Builds a route and its OpenAPI entry from one function, so that the two cannot differ.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::http::{HeaderMap, Method};
use axum::routing::{MethodFilter, MethodRouter, get, on};
use axum::{Json, Router};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{AccessLevel, AdminState, ApiError};

/// The input or output of an operation that has none.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Nothing")]
pub struct EmptyBody {}

pub struct OperationRegistry {
    router: Router<AdminState>,
    paths: Value,
    schemas: SchemaGenerator,
}

impl OperationRegistry {
    pub fn new() -> OperationRegistry {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        OperationRegistry {
            router: Router::new(),
            paths: json!({}),
            schemas: settings.into_generator(),
        }
    }

    /// `method_and_path` is like `GET /api/events/{event}`. `function` receives the path parameters, and an
    /// input parsed from the query string for GET and DELETE, and from the JSON body otherwise.
    pub fn add_operation<P, I, O, F>(
        &mut self,
        method_and_path: &str,
        access: AccessLevel,
        summary: &str,
        function: fn(AdminState, P, I) -> F,
    ) where
        P: DeserializeOwned + Send + 'static,
        I: DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize + JsonSchema,
        F: Future<Output = Result<O, ApiError>> + Send + 'static,
    {
        let (method, path) = method_and_path.split_once(' ').expect("a method and a path");
        let method: Method = method.parse().expect("a method");
        let in_query = matches!(method, Method::GET | Method::DELETE);
        self.paths[path][method.as_str().to_lowercase()] =
            self.describe_operation::<I, O>(path, summary, in_query);
        let handler = move |State(admin): State<AdminState>, request: Request| async move {
            let admin = admin.authorize_request(request.headers(), access).await?;
            let (parameters, input) = parse_request(request, in_query).await?;
            function(admin, parameters, input).await.map(Json)
        };
        self.add_raw_route(
            path,
            on(MethodFilter::try_from(method).expect("a common method"), handler),
        );
    }

    /// Adds a `handler` without JSON input and output. It must call [`AdminState::authorize_request`] itself.
    pub fn add_raw_route(&mut self, path: &str, handler: MethodRouter<AdminState>) {
        self.router = std::mem::take(&mut self.router).route(path, handler);
    }

    pub fn into_router(mut self) -> Router<AdminState> {
        let document = json!({
            "openapi": "3.1.0",
            "info": {"title": "Hookonce admin API", "version": env!("CARGO_PKG_VERSION")},
            "security": [{"token": []}],
            "paths": self.paths,
            "components": {
                "schemas": self.schemas.take_definitions(true),
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            },
        });
        let document = document.to_string();
        let serve = async move |State(admin): State<AdminState>, headers: HeaderMap| {
            admin
                .authorize_request(&headers, AccessLevel::Read)
                .await
                .map(|_| ([("content-type", "application/json")], document))
        };
        self.router.route("/api/openapi.json", get(serve))
    }

    fn describe_operation<I: JsonSchema, O: JsonSchema>(
        &mut self,
        path: &str,
        summary: &str,
        in_query: bool,
    ) -> Value {
        let content = |schema: Value| json!({"application/json": {"schema": schema}});
        let path_parameter_names =
            path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name: &str, location: &str, required: bool, schema: &Value| json!({"name": name, "in": location, "required": required, "schema": schema});
        let string_schema = json!({"type": "string"});
        let mut parameters: Vec<_> = path_parameter_names
            .map(|name| parameter(name, "path", true, &string_schema))
            .collect();
        let error = json!({"type": "object", "required": ["error"], "properties": {"error": string_schema}});
        let mut operation = json!({"summary": summary, "responses": {
            "200": {"description": "Done.", "content": content(self.schemas.subschema_for::<O>().into())},
            "default": {"description": "The cause and the remedy.", "content": content(error)},
        }});
        if in_query {
            let input = Value::from(I::json_schema(&mut self.schemas));
            for (name, schema) in input["properties"].as_object().into_iter().flatten() {
                let required = input["required"]
                    .as_array()
                    .is_some_and(|required| required.contains(&json!(name)));
                parameters.push(parameter(name, "query", required, schema));
            }
        } else {
            operation["requestBody"] =
                json!({"content": content(self.schemas.subschema_for::<I>().into())});
        }
        operation["parameters"] = parameters.into();
        operation
    }
}

async fn parse_request<P: DeserializeOwned + Send, I: DeserializeOwned>(
    request: Request,
    in_query: bool,
) -> Result<(P, I), ApiError> {
    let (mut head, body) = request.into_parts();
    let Path(parameters) = Path::from_request_parts(&mut head, &())
        .await
        .map_err(|error| ApiError::bad_request(error.body_text()))?;
    if in_query {
        let Query(input) = Query::try_from_uri(&head.uri)
            .map_err(|error| ApiError::bad_request(error.body_text()))?;
        return Ok((parameters, input));
    }
    let body = Bytes::from_request(Request::from_parts(head, body), &()).await;
    let body = body.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    let input = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body });
    Ok((
        parameters,
        input.map_err(|error| ApiError::bad_request(format!("the body is not valid: {error}")))?,
    ))
}
