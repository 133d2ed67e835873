//! The recipe's routes and tables on a real database, and the example shop in front of them.

use std::fs;
use std::process::Stdio;

use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::paygate::{PaygateMock, PaygateOptions};
use hookonce_testkit::get_repository_path;
use hookonce_testkit::servers::{self, Port};
use tokio::process::{Child, Command};

use super::payment_fixture::{APP_TOKEN, PaymentFixture};
use crate::support::*;

pub struct ShopFixture {
    pub merchant: PaymentFixture,
    pub database: servers::TestDatabase,
}

/// PHP's built-in web server, which handles one request at a time.
pub struct PhpServer {
    pub url: String,
    _child: Child,
    _port: Port,
}

impl ShopFixture {
    /// `store` is a line of settings, or empty.
    pub async fn start_with_recipe(
        store: &str,
        dialect: Dialect,
        options: PaygateOptions,
    ) -> ShopFixture {
        let read_recipe_file = |name: &str| {
            fs::read_to_string(get_repository_path("crates/hookonce/recipes/paygate").join(name))
                .unwrap()
        };
        let database = servers::TestDatabase::with_shared_server(dialect);
        database.execute_sql(&read_recipe_file(match dialect {
            Dialect::Postgres => "tables.postgres.sql",
            Dialect::MySql => "tables.mysql.sql",
            Dialect::Sqlite => "tables.sqlite.sql",
        }));
        let settings = read_recipe_file("hookonce.toml");
        let is_retained = |line: &&str| {
            !["listen ", "admin_listen ", "store "].iter().any(|key| line.starts_with(key))
        };
        let settings: Vec<_> = settings.lines().filter(is_retained).collect();
        ShopFixture::start_with_settings(
            &format!("{store}{}", settings.join("\n")),
            database,
            options,
        )
        .await
    }

    /// `settings` may refer to the recipe's environment variables.
    pub async fn start_with_settings(
        settings: &str,
        database: servers::TestDatabase,
        options: PaygateOptions,
    ) -> ShopFixture {
        let sandbox = PaygateMock::start_server(options).await.unwrap();
        let mut gateway = Gateway::new_stopped(settings);
        let variables = [
            ("APP_TOKEN", APP_TOKEN),
            ("PAY_API_URL", sandbox.url()),
            ("PAY_API_KEY", "sk_test_sandbox"),
            ("PAY_API_SECRET", "sandbox-secret"),
            ("SHOP_DATABASE_URL", &database.get_url()),
        ];
        gateway.env = variables.map(|(name, value)| (name.into(), value.into())).into();
        gateway.restart().await;
        ShopFixture { merchant: PaymentFixture::from_parts(gateway, sandbox), database }
    }

    /// Waits until the effects of all sandbox webhooks are in the database.
    pub async fn wait_for_effects(&self) {
        self.merchant.wait_for_webhooks().await;
        self.merchant.gateway.wait_until_drained().await;
    }

    /// Builds a `php` command with the shop's environment variables. It logs every warning to the file
    /// `php-log`.
    pub fn build_php_command(&self) -> Command {
        let gateway = &self.merchant.gateway;
        let mut php = Command::new("php");
        php.current_dir(get_repository_path("examples/shop"))
            .kill_on_drop(true)
            .stdin(Stdio::null());
        php.args(["-d", "error_reporting=-1", "-d", "log_errors=1", "-d"]);
        php.arg(format!("error_log={}", gateway.resolve_path("php-log").display()));
        php.envs(gateway.env.iter().cloned()).env("HOOKONCE_URL", gateway.build_admin_url(""));
        php
    }

    pub async fn serve_shop(&self) -> PhpServer {
        let port = Port::reserve_unused();
        let mut php = self.build_php_command();
        php.args(["-S", &port.get_address(), "-t", "public"]);
        PhpServer { url: port.get_url(), _child: spawn_server(php, &port).await, _port: port }
    }

    pub fn read_php_log(&self) -> String {
        fs::read_to_string(self.merchant.gateway.resolve_path("php-log")).unwrap_or_default()
    }
}
