//! `demo`.

use crate::support::*;

#[tokio::test]
async fn demo_totals_are_correct_only_behind_the_gateway() {
    let directory = tempfile::tempdir().unwrap();
    let mut demo = build_hookonce_command(directory.path());
    demo.args(["demo", "--exit"]).env("TMPDIR", directory.path());
    let output = CommandOutput::from_command(demo).await.expect_success();
    assert!(output.contains("5 naive, 0 behind Hookonce"), "{output}");
    assert!(output.contains("✗ ฿1500, expired") && output.contains("✓ ฿500, settled"), "{output}");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}
