//! A SQLite-backed shop that receives either a gateway's deliveries or webhooks through a naive handler.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use parking_lot::{Mutex, MutexGuard};
use rusqlite::Connection;
use serde_json::Value;
use tokio::net::TcpListener;

const SCHEMA_SQL: &str = "PRAGMA journal_mode = WAL;
    CREATE TABLE orders (name TEXT NOT NULL);
    CREATE TABLE wallets (user TEXT PRIMARY KEY, minor INTEGER NOT NULL);
    CREATE TABLE topups (reference TEXT PRIMARY KEY, user TEXT NOT NULL, status TEXT NOT NULL)";

#[derive(Clone)]
pub struct DemoShop {
    /// `/orders` takes one LINE event. `/in/line` and `/in/pay` are the naive handler.
    pub url: String,
    db: Arc<Mutex<Connection>>,
}

impl DemoShop {
    pub async fn start_server(file: &Path) -> anyhow::Result<DemoShop> {
        let db = Connection::open(file)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        db.execute_batch(SCHEMA_SQL)?;
        let shop =
            DemoShop { url: format!("http://{}", listener.local_addr()?), db: Arc::new(db.into()) };
        let handler = |apply_event: fn(&DemoShop, &Value) -> rusqlite::Result<()>| {
            post(async move |State(shop), Json(body)| {
                apply_event(&shop, &body).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
            })
        };
        let routes = Router::new()
            .route("/orders", handler(DemoShop::insert_order))
            .route("/in/line", handler(|shop, body| shop.insert_order(&body["events"][0])))
            .route("/in/pay", handler(DemoShop::apply_unverified_payment));
        tokio::spawn(axum::serve(listener, routes.with_state(shop.clone())).into_future());
        Ok(shop)
    }

    /// Each `user` makes one deposit, whose reference is the user name.
    pub fn insert_open_deposit(&self, user: &str) -> rusqlite::Result<()> {
        self.lock_database().execute("INSERT INTO wallets VALUES (?, 0)", [user])?;
        self.lock_database().execute("INSERT INTO topups VALUES (?1, ?1, 'open')", [user]).map(drop)
    }

    pub fn count_orders(&self, name: &str) -> rusqlite::Result<i64> {
        self.lock_database().query_one(
            "SELECT count(*) FROM orders WHERE name = ?",
            [name],
            |row| row.get(0),
        )
    }

    /// Returns the wallet balance and the deposit status of `user`.
    pub fn get_deposit(&self, user: &str) -> rusqlite::Result<(i64, String)> {
        let select = "SELECT minor, status FROM wallets JOIN topups USING (user) WHERE user = ?";
        self.lock_database().query_one(select, [user], |row| row.try_into())
    }

    fn insert_order(&self, event: &Value) -> rusqlite::Result<()> {
        let name = event["postback"]["data"].as_str().and_then(|data| data.split("order=").nth(1));
        self.lock_database().execute("INSERT INTO orders VALUES (?)", [name]).map(drop)
    }

    fn apply_unverified_payment(&self, event: &Value) -> rusqlite::Result<()> {
        let deposit = &event["data"]["object"];
        let text = |name: &str| deposit[name].as_str().unwrap_or_default();
        let user = text("merchant_reference");
        let amount = deposit["amount_received_minor"].as_i64();
        let delta = match (&*self.get_deposit(user)?.1, text("status")) {
            (_, "settled") => amount.unwrap_or(0),
            ("settled", "reversed") => -amount.unwrap_or(0),
            _ => 0,
        };
        self.lock_database()
            .execute("UPDATE wallets SET minor = minor + ? WHERE user = ?", (delta, user))?;
        self.lock_database()
            .execute("UPDATE topups SET status = ? WHERE user = ?", (text("status"), user))
            .map(drop)
    }

    fn lock_database(&self) -> MutexGuard<'_, Connection> {
        self.db.lock()
    }
}
