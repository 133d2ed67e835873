//! The commands that work on databases and stores.

mod copy;
mod import;

use std::path::Path;
use std::process::ExitCode;

use hookonce_core::sql_template::Dialect;

use crate::output::print_line;

#[derive(clap::Subcommand)]
pub enum DatabaseCommand {
    /// Load the `once` keys or balances that an earlier system has already applied
    Import(import::ImportArgs),
    /// Print the statement that creates the receipts table
    Receipts {
        database: DatabaseKind,
        /// Grant access to this PostgreSQL role, and limit the policy to it. Repeat for several gateways
        #[arg(long = "role", value_name = "NAME")]
        roles: Vec<String>,
    },
    /// Manage the store
    #[command(subcommand)]
    Store(StoreCommand),
}

#[derive(clap::Subcommand)]
pub enum StoreCommand {
    /// Copy an embedded store to PostgreSQL, and verify the copy
    Copy(copy::StoreCopyArgs),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DatabaseKind {
    #[value(alias = "postgresql")]
    Postgres,
    #[value(alias = "mariadb")]
    Mysql,
    Sqlite,
}

impl DatabaseCommand {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        match self {
            DatabaseCommand::Import(import) => import.run_command(config).await?,
            DatabaseCommand::Store(StoreCommand::Copy(copy)) => copy.run_command(config).await?,
            DatabaseCommand::Receipts { database: DatabaseKind::Postgres, roles } => {
                print_line!("{}", hookonce_sql::build_postgres_receipts_ddl(&roles));
            }
            DatabaseCommand::Receipts { database, roles } => {
                anyhow::ensure!(roles.is_empty(), "`--role` applies only to `postgres`");
                let dialect = match database {
                    DatabaseKind::Postgres => Dialect::Postgres,
                    DatabaseKind::Mysql => Dialect::MySql,
                    DatabaseKind::Sqlite => Dialect::Sqlite,
                };
                print_line!("{}", hookonce_sql::build_receipts_ddl(dialect));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
