//! The recipes for Stripe and Omise, with events that share a timestamp and arrive in every order.

use serde_json::{Value, json};

use super::run_init_command;

const PERMUTATIONS: [[usize; 3]; 6] =
    [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

/// Sends a charge's three events twice in each permutation, then one sample. Returns each charge's
/// ledger sum and payment count.
async fn collect_ledger_totals(
    provider: &str,
    events: impl Fn(&str) -> [Value; 3],
) -> Vec<(i64, i64)> {
    let secret = format!("{}_WEBHOOK_SECRET", provider.to_uppercase());
    let mut gateway = run_init_command(&[provider], &[(&secret, super::SECRET)]).await;
    let file = gateway.resolve_path("hookonce.toml");
    let settings = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&file, settings.replace(&format!("${{{secret}}}"), super::SECRET)).unwrap();
    gateway.restart().await;
    let sender = gateway.create_sender(provider);
    for (charge, permutation) in PERMUTATIONS.into_iter().enumerate() {
        let events = events(&format!("a{charge}"));
        for index in [permutation, permutation].concat() {
            let mut event = events[index].clone();
            event["id"] = json!(format!("evt_{charge}_{index}"));
            sender.send_expecting_ack(event.to_string()).await;
        }
    }
    gateway.run_command(&["send", "--copies", "3"]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(gateway.list_items("/api/deliveries?state=dead").await, [] as [Value; 0]);
    let database = rusqlite::Connection::open(gateway.resolve_path("shop.db")).unwrap();
    let sums =
        "SELECT sum(delta_minor), (SELECT count(*) FROM payments p WHERE p.charge_id = l.charge_id)
                FROM ledger l GROUP BY charge_id ORDER BY charge_id";
    let mut sums = database.prepare(sums).unwrap();
    let rows = sums.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    let mut rows: Vec<_> = rows.map(Result::unwrap).collect();
    assert_eq!(rows.pop(), Some((59_000, 1)), "the sample");
    rows
}

fn build_stripe_event(
    charge: &str,
    api_version: &str,
    status: &str,
    captured: Option<i64>,
    refunded: i64,
) -> Value {
    let charge = json!({"id": charge, "object": "charge", "status": status, "currency": "thb",
        "amount": 1000, "captured": captured.is_some(), "amount_captured": captured,
        "amount_refunded": refunded});
    json!({"type": "charge.updated", "api_version": api_version, "created": 1_798_761_600,
           "data": {"object": charge}})
}

#[tokio::test]
async fn stripe_charge_balance_is_captured_minus_refunded() {
    let events = |charge: &str| {
        let event = |status, captured, refunded| {
            build_stripe_event(charge, "2025-09-30.clover", status, captured, refunded)
        };
        [
            event("pending", None, 0),
            event("succeeded", Some(600), 0),
            event("succeeded", Some(600), 100),
        ]
    };
    assert_eq!(collect_ledger_totals("stripe", events).await, [(500, 1); 6]);
}

#[tokio::test]
async fn uncaptured_amount_is_not_subtracted_twice_under_an_older_api() {
    let events = |charge: &str| {
        let event = |captured, refunded| {
            build_stripe_event(charge, "2024-06-20", "succeeded", captured, refunded)
        };
        [event(None, 0), event(Some(600), 400), event(Some(600), 500)]
    };
    assert_eq!(collect_ledger_totals("stripe", events).await, [(500, 1); 6]);
}

#[tokio::test]
async fn amounts_take_precedence_over_an_inconsistent_api_version() {
    for (api_version, refunded, expected_balance) in
        [("2024-06-20", 100, 500), ("2025-09-30.clover", 900, 100)]
    {
        let events = |charge: &str| {
            let event = |captured, refunded| {
                build_stripe_event(charge, api_version, "succeeded", captured, refunded)
            };
            [event(None, 0), event(Some(600), 0), event(Some(600), refunded)]
        };
        assert_eq!(collect_ledger_totals("stripe", events).await, [(expected_balance, 1); 6]);
    }
}

#[tokio::test]
async fn partial_captures_count_in_the_balance_before_the_charge_is_paid() {
    let events = |charge: &str| {
        [(300, 0), (700, 0), (700, 400)].map(|(captured, refunded)| {
            let mut event =
                build_stripe_event(charge, "2024-06-20", "succeeded", Some(captured), refunded);
            event["data"]["object"]["captured"] = false.into();
            event
        })
    };
    assert_eq!(collect_ledger_totals("stripe", events).await, [(300, 0); 6]);
}

#[tokio::test]
async fn connected_account_test_payment_is_not_credited() {
    let events = |charge: &str| {
        [0, 1, 2].map(|_| {
            let mut event = build_stripe_event(charge, "2024-06-20", "succeeded", Some(1000), 0);
            (event["account"], event["livemode"]) = ("acct_1".into(), (charge == "a0").into());
            event
        })
    };
    assert_eq!(collect_ledger_totals("stripe", events).await, [(1000, 1)]);
}

#[tokio::test]
async fn omise_refund_counts_once_and_pending_does_not_overwrite_paid() {
    let events = |id: &str| {
        let event =
            |key, data| json!({"key": key, "created_at": "2027-01-01T00:00:00Z", "data": data});
        let charge = |status| {
            json!({"object": "charge", "id": id, "status": status, "amount": 1000,
                                     "currency": "THB", "refunded_amount": 300})
        };
        let refund = json!({"object": "refund", "id": format!("rfnd_{id}"), "charge": id,
                            "amount": 300, "currency": "THB"});
        [
            event("charge.create", charge("pending")),
            event("charge.complete", charge("successful")),
            event("refund.create", refund),
        ]
    };
    assert_eq!(collect_ledger_totals("omise", events).await, [(700, 1); 6]);
}

#[tokio::test]
async fn failed_stripe_refund_is_recorded_for_review_once() {
    let mut gateway = run_init_command(&["stripe"], &[]).await;
    gateway.restart().await;
    let updated = "charge.refund.updated";
    for (id, name, refund, status) in [
        (1, updated, "re_0", "succeeded"),
        (2, updated, "re_1", "failed"),
        (3, "refund.failed", "re_1", "failed"),
        (4, "refund.failed", "re_2", "failed"),
        (5, updated, "re_3", "failed"),
    ] {
        let event = json!({"id": id, "type": name, "created": 1_798_761_600, "data": {"object":
            {"id": refund, "status": status, "object": "refund", "charge": "ch_1", "amount": 300, "currency": "thb"}}});
        std::fs::write(gateway.resolve_path("event.json"), event.to_string()).unwrap();
        gateway.run_command(&["send", "--file", "event.json"]).await.expect_success();
    }
    gateway.wait_until_drained().await;
    let database = rusqlite::Connection::open(gateway.resolve_path("shop.db")).unwrap();
    let sum_query = "SELECT sum(amount_minor) FROM failed_refunds WHERE charge_id = 'ch_1'";
    assert_eq!(database.query_row(sum_query, [], |row| row.get::<_, i64>(0)).unwrap(), 900);
    assert_eq!(gateway.list_items("/api/deliveries").await.len(), 3);
}
