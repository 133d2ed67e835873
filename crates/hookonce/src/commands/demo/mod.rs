//! `demo`: runs the real gateway and a naive handler against duplicate, reordered and forged webhooks.

mod senders;
mod shop;

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use hookonce_core::delivery::DeliveryState;
use hookonce_sandbox::paygate::{PaygateMock, ScriptAction, SlipVerdict};
use senders::DemoSenders;
use shop::DemoShop;

use super::serve::listen_for_shutdown;
use crate::gateway::Gateway;
use crate::output::{print_line, print_rows};
use crate::settings_file;

const LOGIN_LINK_TTL: Duration = Duration::from_secs(24 * 3600);
const DELIVERY_WAIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct DemoArgs {
    /// Exit after printing the results, with 1 if they are incorrect
    #[arg(long)]
    exit: bool,
}

/// The shop state that a scenario checks.
enum ShopQuery {
    Orders(&'static str),
    Deposit(&'static str),
}

/// For each scenario of `run_scenarios`: its description, the state to check, and the expected value.
const SCENARIOS: [(&str, ShopQuery, &str); 5] = [
    ("LINE sends one order 5 times at once", ShopQuery::Orders("1001"), "1 order"),
    ("A customer taps \"order\" twice", ShopQuery::Orders("1002"), "1 order"),
    ("฿500 settled 3 times, then an old expired", ShopQuery::Deposit("user-1"), "฿500, settled"),
    ("฿300 reversed, then an old settled", ShopQuery::Deposit("user-2"), "฿0, reversed"),
    ("A forged ฿500 settled", ShopQuery::Deposit("user-3"), "฿0, open"),
];

impl DemoArgs {
    pub async fn run_command(self) -> anyhow::Result<ExitCode> {
        let stop = listen_for_shutdown()?;
        let directory = tempfile::Builder::new().prefix("hookonce-demo-").tempdir()?;
        let file = directory.path().join("hookonce.toml");
        let shop = DemoShop::start_server(&directory.path().join("shop.db")).await?;
        let naive = DemoShop::start_server(&directory.path().join("naive.db")).await?;
        let paygate = PaygateMock::start_server(Default::default()).await?;
        write_settings(&file, &shop, &paygate)?;
        let gateway = Gateway::start_serving(&file).await?;
        let settings = gateway.engine.settings();
        let token = settings_file::read_token(&settings.store.get_token_path(&file))?;
        let senders = DemoSenders {
            http: hookonce_engine::build_http_client()?,
            target_urls: [format!("http://{}", gateway.public_address), naive.url.clone()],
            out_url_and_token: (
                format!("http://{}/out/pay", gateway.admin_address),
                token.expose().into(),
            ),
            line_source: settings.sources["line"].clone(),
            paygate,
        };

        run_scenarios(&senders, [&shop, &naive]).await?;
        let wait_result =
            tokio::time::timeout(DELIVERY_WAIT_TIMEOUT, wait_for_deliveries(&gateway)).await;
        wait_result.context("the deliveries did not finish")??;
        let is_correct = report_results(&shop, &naive)?;
        if !self.exit {
            print_line!("\nThe gateway is still running; Ctrl-C ends it and deletes its data.\n");
            let console = format!("http://{}", gateway.admin_address);
            print_line!(
                "  Console    {}",
                hookonce_admin::build_login_link(&console, &token, LOGIN_LINK_TTL)
            );
            // Under `cargo run` it is not on the PATH.
            let command = std::env::args().next().unwrap_or_default();
            print_line!("  Commands   {command} --config {} events", file.display());
            stop.await;
        }
        gateway.shut_down().await;
        Ok(if is_correct { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn write_settings(file: &Path, shop: &DemoShop, paygate: &PaygateMock) -> anyhow::Result<()> {
    // The file has explicit ports, so that other commands can read this gateway's address from it.
    let bind_free_port = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let public = bind_free_port()?;
    let admin = bind_free_port()?;
    let text = include_str!("hookonce.toml")
        .replace("$LISTEN", &public.local_addr()?.to_string())
        .replace("$ADMIN_LISTEN", &admin.local_addr()?.to_string())
        .replace("$LINE_SECRET", &settings_file::generate_random_hex::<16>())
        .replace("$PAYGATE", paygate.url())
        .replace("$APP_SECRET", &format!("whsec_{}", settings_file::generate_random_hex::<24>()))
        .replace("$APP", &format!("{}/orders", shop.url));
    Ok(std::fs::write(file, text)?)
}

async fn run_scenarios(senders: &DemoSenders, shops: [&DemoShop; 2]) -> anyhow::Result<()> {
    let copies =
        (0..5).map(|copy| senders.build_postback("01DEMO000000000000000TAP01", "1001", copy > 0));
    senders.send_webhooks(&copies.collect::<anyhow::Result<Vec<_>>>()?).await?;
    let build_postback = |event| senders.build_postback(event, "1002", false);
    senders
        .send_webhooks(&[
            build_postback("01DEMO000000000000000TAP02")?,
            build_postback("01DEMO000000000000000TAP03")?,
        ])
        .await?;

    for user in ["user-1", "user-2", "user-3"] {
        shops.iter().try_for_each(|shop| shop.insert_open_deposit(user))?;
    }
    let pay = ScriptAction::Slip { verdict: SlipVerdict::Good };
    let late =
        senders.create_deposit("user-1", 50_000, &[ScriptAction::Expire, pay.clone()]).await?;
    let reversed = senders.create_deposit("user-2", 30_000, &[pay, ScriptAction::Reverse]).await?;
    let unpaid = senders.create_deposit("user-3", 50_000, &[]).await?;
    senders.send_webhooks(&vec![senders.build_deposit_webhook(&late, "settled")?; 3]).await?;
    for (deposit, status) in [(&late, "expired"), (&reversed, "reversed"), (&reversed, "settled")] {
        senders.send_webhooks(&[senders.build_deposit_webhook(deposit, status)?]).await?;
    }
    senders
        .send_webhooks(&[senders
            .build_deposit_webhook(&late, "settled")?
            .into_forged(&unpaid, "user-3")?])
        .await
}

async fn wait_for_deliveries(gateway: &Gateway) -> anyhow::Result<()> {
    loop {
        let counters = gateway.engine.store.get_counters().await?;
        if ["app", "books"]
            .iter()
            .all(|name| counters.get_delivery_count(name, DeliveryState::Pending) == 0)
        {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Prints the state of each shop's database, and returns whether `shop` has all the expected values.
fn report_results(shop: &DemoShop, naive: &DemoShop) -> anyhow::Result<bool> {
    let mut rows =
        vec![["SENT", "RIGHT", "NAIVE HANDLER", "BEHIND HOOKONCE"].map(String::from).to_vec()];
    let mut mismatch_counts = [0, 0];
    for (description, effect, expected) in &SCENARIOS {
        let mut row = vec![description.to_string(), expected.to_string()];
        for (shop, mismatch_count) in [naive, shop].into_iter().zip(&mut mismatch_counts) {
            let actual = effect.read_value(shop)?;
            *mismatch_count += usize::from(actual != *expected);
            row.push(format!("{} {actual}", if actual == *expected { '✓' } else { '✗' }));
        }
        rows.push(row);
    }
    print_line!("Two shops get the same webhooks. One acts on each request as it comes.\n");
    print_rows(&rows)?;
    print_line!(
        "\nWrong, as counted in each shop's own database: {} naive, {} behind Hookonce.",
        mismatch_counts[0],
        mismatch_counts[1]
    );
    Ok(mismatch_counts[1] == 0)
}

impl ShopQuery {
    fn read_value(&self, shop: &DemoShop) -> rusqlite::Result<String> {
        Ok(match self {
            ShopQuery::Orders(name) => match shop.count_orders(name)? {
                1 => "1 order".into(),
                count => format!("{count} orders"),
            },
            ShopQuery::Deposit(user) => match shop.get_deposit(user)? {
                (minor, status) if minor % 100 == 0 => format!("฿{}, {status}", minor / 100),
                (minor, status) => format!("{minor} satang, {status}"),
            },
        })
    }
}
