//! `calls`, `reconcile` and `reconciliations`.

mod reconcile;

use std::path::Path;
use std::process::ExitCode;

use hookonce_admin::api::EmptyBody;
use hookonce_admin::api::calls::CallView;
use hookonce_admin::api::reconciliation::{DayQuery, DayResults};
use hookonce_store::CallState;

use super::queries::ListArgs;
use crate::client::AdminClient;
use crate::output::OutputFormat;

#[derive(clap::Subcommand)]
pub enum PaymentCommand {
    /// List the calls through /out whose outcome is unknown
    Calls(CallsArgs),
    /// Compare a route's effects with a statement: exit 0 if equal, 1 if not, 2 on an error
    Reconcile(Box<reconcile::ReconcileArgs>),
    /// List the result of `reconcile` for each day
    Reconciliations(ReconciliationsArgs),
}

#[derive(clap::Args)]
pub struct CallsArgs {
    /// unresolved, done, refused or closed
    #[arg(long, default_value = "unresolved")]
    state: CallState,
    /// Mark this call as having created no order, after you have verified that with the payment gateway
    #[arg(long, value_name = "SEQ")]
    close: Option<i64>,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args)]
pub struct ReconciliationsArgs {
    #[arg(long)]
    route: String,
    /// At most 1000
    #[arg(long, default_value_t = 31)]
    limit: usize,
    #[command(flatten)]
    format: OutputFormat,
}

impl PaymentCommand {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        match self {
            PaymentCommand::Calls(calls) => calls.run_command(config).await?,
            PaymentCommand::Reconcile(reconcile) => {
                return Ok(super::to_exit_code(reconcile.run_command(config).await));
            }
            PaymentCommand::Reconciliations(ReconciliationsArgs { route, limit, format }) => {
                let path = ["routes", &route, "reconciliations"];
                let query = DayQuery { limit: Some(limit) };
                let stored: DayResults = AdminClient::new(config)?.get_json(&path, &query).await?;
                format.print_table(&stored.days, &["day", "matched", "differences", "finished"])?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl CallsArgs {
    async fn run_command(self, config: &Path) -> anyhow::Result<()> {
        let client = AdminClient::new(config)?;
        if let Some(call) = self.close {
            let _: EmptyBody =
                client.post_json(&["calls", &call.to_string(), "close"], &EmptyBody {}).await?;
        }
        let filter = serde_json::json!({"state": self.state});
        let calls: Vec<CallView> =
            self.list.fetch_items(&client, "calls", filter, |_| true).await?;
        let fields =
            ["seq", "created_at", "source", "path", "reference", "order", "attempts", "detail"];
        self.list.format.print_table(&calls, &fields)
    }
}
