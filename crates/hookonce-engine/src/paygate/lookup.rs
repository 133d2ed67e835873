//! Fetches one order from the gateway.

use std::time::Duration;

use bytes::Bytes;
use hookonce_core::event::Order;
use hookonce_core::paygate::{FetchedOrder, OrderPaths, ResponseClass};
use http::Response;
use reqwest::Url;

use super::api::{ATTEMPT_TIMEOUT, PaygateApi, PaygateRequest};

/// The result of fetching one order.
pub(super) enum OrderLookup {
    Found(FetchedOrder),
    UnknownOrder,
    /// No request was made, for this reason.
    Unconfigured(String),
    /// With the delay before a retry.
    Failed(Duration),
}

impl PaygateApi {
    pub(super) fn find_order_paths(&self, kind: &str) -> Option<OrderPaths<'_>> {
        self.settings().find_order_paths(kind).ok()
    }

    pub(super) fn build_order_url(&self, order: &Order) -> Result<Url, String> {
        let mut url =
            self.build_url(self.settings().find_order_paths(&order.kind)?.collection_path, None);
        url.path_segments_mut().expect("`api_url` is an HTTP URL").push(&order.id);
        Ok(url)
    }

    pub(super) fn parse_order(&self, response: &Response<Bytes>) -> Option<FetchedOrder> {
        FetchedOrder::from_response(response.body(), self.settings())
    }

    /// One authenticated read. Only the order itself proves that it is ours: a proxy's page with
    /// status 200 does not.
    pub(super) async fn look_up_order(&self, order: &Order) -> OrderLookup {
        let url = match self.build_order_url(order) {
            Ok(url) => url,
            Err(reason) => return OrderLookup::Unconfigured(reason),
        };
        let attempt =
            self.attempt_request(&PaygateRequest::from_url(url), ATTEMPT_TIMEOUT, 1).await;
        match attempt.response {
            Some((response, ResponseClass::Success)) => match self.parse_order(&response) {
                Some(fetched) if fetched.order_status.id == order.id => {
                    return OrderLookup::Found(fetched);
                }
                _ => tracing::warn!(
                    order = order.id,
                    "the answer is not this order; check `api_url` and `api.order`"
                ),
            },
            // A proxy's 404, which lacks the gateway's error object, does not prove that the order is
            // unknown.
            Some((
                response,
                ResponseClass::RejectedBeforeProcessing(failure) | ResponseClass::Rejected(failure),
            )) if self.settings().unknown_order.contains(&response.status().as_u16())
                && failure.code.is_some() =>
            {
                return OrderLookup::UnknownOrder;
            }
            _ => {}
        }
        OrderLookup::Failed(attempt.retry_delay)
    }
}
