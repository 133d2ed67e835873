name: ci
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1" # advisories appear without a commit

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    container: rust:1.100-bookworm
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: rustup component add clippy rustfmt
      # The checkout belongs to another user than the container's, and `.ci/lint` lists files with git.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run --without-shared-data

  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: .ci/audit
