//! `init`: writes a recipe with its files, and prints the next steps.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hookonce_core::settings::{DestinationConfig, ServerSettings};
use hookonce_core::source::Preset;

use super::placeholders;
use super::recipe::{self, Recipe};
use super::settings_draft::{SECRETS_DIRECTORY, SettingsDraft};
use crate::client::to_connect_address;
use crate::output::{print_line, print_rows};
use crate::settings_file;

#[derive(clap::Args)]
pub struct InitArgs {
    /// A provider (`hookonce providers` lists them), or line-meta
    name: Option<String>,
    /// Post every event to your existing handler at this URL, signed as the provider signs
    #[arg(long, value_name = "URL", value_parser = super::sender_args::parse_http_url)]
    to: Option<reqwest::Url>,
    /// The public address
    #[arg(long, value_name = "ADDR", default_value_t = ServerSettings::default().listen)]
    listen: SocketAddr,
    /// The address of the console and the admin API
    #[arg(long, value_name = "ADDR", default_value_t = ServerSettings::default().admin_listen)]
    admin_listen: SocketAddr,
}

impl InitArgs {
    pub fn run_command(self, file: &Path) -> anyhow::Result<()> {
        let Some(name) = &self.name else {
            let names = Preset::list_names().collect::<Vec<_>>().join(", ");
            bail!(
                "say what to receive, such as `hookonce init stripe`. There are whole recipes for \
                 {}, and plain files for {names}",
                recipe::RECIPE_NAMES
            );
        };
        let recipe = Recipe::from_name(name, self.to.as_ref().map(reqwest::Url::as_str))?;
        ensure!(
            !file.exists(),
            "{} is there already; move it away, or name another with --config",
            file.display()
        );
        let draft = SettingsDraft::new(&recipe, self.listen, self.admin_listen)?;
        let mut output_directory =
            OutputDirectory { path: file.with_file_name(""), report: Vec::new() };
        // The store will hold the admin token and the senders' bodies.
        output_directory.create_private_directory(ServerSettings::default().store.expose())?;
        if !draft.secrets.is_empty() {
            output_directory.create_private_directory(SECRETS_DIRECTORY)?;
        }
        for (name, secret) in &draft.secrets {
            output_directory.add_file(
                name,
                "a made-up secret; where the provider issues one, put that here",
                |path| create_file(path, &format!("{secret}\n"), 0o600),
            )?;
        }
        for (name, text) in recipe.files {
            let description =
                if name.ends_with(".sql") { "the tables to create" } else { "a sample" };
            output_directory.add_file(name, description, |path| create_file(path, text, 0o644))?;
        }
        let is_trial =
            draft.text.contains(&format!("\"sqlite://{}\"", placeholders::DATABASE_FILE_NAME));
        if let Some(tables) = recipe.find_sqlite_schema().filter(|_| is_trial) {
            output_directory.add_file(
                placeholders::DATABASE_FILE_NAME,
                "a trial database with those tables",
                |path| placeholders::create_database(path, tables),
            )?;
        }
        // Written last, so that a partially failed `init` can be rerun.
        create_file(file, &draft.text, 0o644)?;
        output_directory.report.insert(0, vec![file.display().to_string(), "the settings".into()]);
        print_rows(&output_directory.report)?;
        if !draft.environment_variables.is_empty() {
            print_line!(
                "\nIt reads from the environment: {}",
                draft.environment_variables.join(", ")
            );
        }
        let settings = settings_file::load_settings(file)
            .context("the file is written, but needs a correction")?;
        let source = settings.sources.keys().next().context("there is no source")?;
        let url = format!("http://{}/in/{source}", to_connect_address(self.listen));
        let has_real_database = settings.destinations.values().any(|destination| {
            matches!(&destination.target, DestinationConfig::Sql(sql) if !placeholders::is_trial_database(sql.url.expose()))
        });
        print_next_steps(&recipe, file, &url, has_real_database);
        Ok(())
    }
}

struct OutputDirectory {
    path: PathBuf,
    /// One row for each file: its path and description.
    report: Vec<Vec<String>>,
}

impl OutputDirectory {
    /// Creates the directory `name` with mode 0700 and a `.gitignore` that excludes its content.
    fn create_private_directory(&self, name: &str) -> anyhow::Result<()> {
        let path = self.path.join(name);
        if path.exists() {
            return Ok(());
        }
        let create_directory = || {
            fs::create_dir_all(&self.path)?;
            DirBuilder::new().mode(0o700).create(&path)
        };
        create_directory().with_context(|| format!("cannot make {}", path.display()))?;
        create_file(&path.join(".gitignore"), "*\n", 0o644)
    }

    fn add_file(
        &mut self,
        name: &str,
        description: &str,
        write_file: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let path = self.path.join(name);
        let description = if path.exists() {
            "was there already, and is left as it is"
        } else {
            write_file(&path).map(|()| description)?
        };
        self.report.push(vec![path.display().to_string(), description.into()]);
        Ok(())
    }
}

fn create_file(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
        file.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn print_next_steps(recipe: &Recipe, file: &Path, webhook_url: &str, has_real_database: bool) {
    let mut command = "hookonce".to_owned();
    if let Some(name) = file.file_name().filter(|name| *name != "hookonce.toml") {
        command += &format!(" --config {}", name.display());
    }
    let directory = file.parent().filter(|parent| !parent.as_os_str().is_empty());
    let location = directory.map(|path| format!(" in {}", path.display())).unwrap_or_default();
    print_line!("\nStart it{location}:\n  {command} serve");
    if has_real_database {
        print_line!("Create the tables in your database, and check them: {command} doctor");
        print_line!(
            "A sample or a stand-in would put made-up money there, so use one only on a test system."
        );
    } else if recipe.preset.name == "paygate" {
        print_line!("For a stand-in of the payment gateway, in another terminal:");
        print_line!("  hookonce sandbox paygate --webhook-url {webhook_url}");
    } else if recipe.example_commands.is_empty() {
        print_line!("Only the provider can sign its requests, so send a test event from there.");
    } else {
        print_line!("Then, in another terminal:");
        recipe.example_commands.iter().for_each(|trial| print_line!("  {command} {trial}"));
    }
}
