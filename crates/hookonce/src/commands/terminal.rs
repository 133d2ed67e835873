//! Confirmation prompts and progress bars for an interactive terminal.

use std::io::IsTerminal;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn is_interactive() -> bool {
    std::io::stdin().is_terminal()
}

/// Fails unless the user enters `y` or `yes`.
pub fn prompt_for_confirmation(question: &str) -> anyhow::Result<()> {
    eprint!("{question} [y/N] ");
    let input = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(matches!(&*input.trim().to_lowercase(), "y" | "yes"), "nothing was done");
    Ok(())
}

/// The bar is drawn only on a terminal, and is cleared on drop.
pub fn create_progress_bar(label: &str, length: u64) -> ProgressBar {
    style_progress_bar(ProgressBar::new(length), label, "{msg} {wide_bar} {percent}%, {eta} left")
}

/// For work of unknown length. It shows the position as a count.
pub fn create_spinner(label: &str) -> ProgressBar {
    let spinner =
        style_progress_bar(ProgressBar::no_length(), label, "{spinner} {msg}: {human_pos}");
    spinner.enable_steady_tick(std::time::Duration::from_millis(100));
    spinner
}

/// Runs the blocking `work` with a spinner. `work` reports a table name and its count of copied rows.
pub async fn run_copy_with_progress<T: Send + 'static>(
    work: impl FnOnce(&dyn Fn(&str, u64)) -> hookonce_store::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let task = tokio::task::spawn_blocking(|| {
        let spinner = create_spinner("copying");
        work(&|table, row_count| {
            spinner.set_message(table.to_owned());
            spinner.set_position(row_count);
        })
    });
    Ok(task.await??)
}

fn style_progress_bar(bar: ProgressBar, label: &str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = bar.with_style(style).with_message(label.to_owned());
    bar.tick();
    bar.with_finish(ProgressFinish::AndClear)
}
