//! Scripts that define an order's lifecycle after its creation.

use std::collections::VecDeque;
use std::str::FromStr;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// An order's lifecycle. By default a deposit gets 201 and waits for a slip.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OrderScript {
    /// Respond to the deposit request with 202.
    pub waiting: bool,
    pub legs: Option<u8>,
    pub expires_in_seconds: Option<u32>,
    /// The verdicts for uploaded slips, in order. Further slips are `good` unless they have settled a
    /// deposit.
    pub verdicts: VecDeque<SlipVerdict>,
    /// The duration of a slip's verification. Default: 2.
    pub verdict_seconds: Option<u32>,
    /// The amount transferred, as a percentage of the amount ordered. Default: 100.
    pub transferred_percent: Option<u16>,
    /// Reports `liquidity_source` as `external_gateway`.
    pub external: bool,
    pub steps: Vec<ScriptStep>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScriptStep {
    /// The delay after the previous step.
    #[serde(default)]
    pub after_seconds: u32,
    #[serde(flatten)]
    pub action: ScriptAction,
}

/// An action on an order by the gateway, its staff or the payer.
#[derive(Debug, Clone, Serialize, Deserialize, clap::Subcommand)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum ScriptAction {
    /// Find legs for a waiting deposit
    Match,
    /// Cancel a deposit: terminally if it is waiting, otherwise with 24 h for late slips
    Cancel,
    /// Expire a deposit or a withdrawal now
    Expire,
    /// Move a deposit's expiry to this many seconds from now
    ExpireIn { seconds: u32 },
    /// Upload a slip as the payer, and apply the verdict immediately
    Slip { verdict: SlipVerdict },
    /// Settle a deposit, as staff do after a review
    Settle {
        /// The amount transferred; by default, the script's transferred_percent of the order
        #[arg(long)]
        transferred_minor: Option<i64>,
    },
    /// Reverse a settled deposit
    Reverse,
    /// Pay one of PARTS equal shares of what remains of a withdrawal; 1 pays it all
    Fill { parts: u8 },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum SlipVerdict {
    Good,
    Duplicate,
    WrongName,
    Unreadable,
}

/// Scripts by name, each as the JSON that a user could have written.
pub const NAMED_SCRIPTS: &[(&str, &str)] = &[
    ("manual", "{}"),
    ("paid", r#"{"steps":[{"after_seconds":1,"action":"slip","verdict":"good"}]}"#),
    ("wait-then-match", r#"{"waiting":true,"steps":[{"after_seconds":5,"action":"match"}]}"#),
    ("no-liquidity", r#"{"waiting":true,"steps":[{"after_seconds":5,"action":"cancel"}]}"#),
    ("three-legs", r#"{"legs":3}"#),
    ("short-expiry", r#"{"expires_in_seconds":240}"#),
    ("duplicate-slip", r#"{"verdicts":["duplicate"]}"#),
    ("wrong-name", r#"{"verdicts":["wrong-name"]}"#),
    ("unreadable-slip", r#"{"verdicts":["unreadable"]}"#),
    ("underpaid", r#"{"transferred_percent":80}"#),
    ("overpaid", r#"{"transferred_percent":120}"#),
    (
        "late-after-expiry",
        r#"{"steps":[{"after_seconds":1,"action":"expire"},{"after_seconds":5,"action":"slip","verdict":"good"}]}"#,
    ),
    (
        "late-after-cancel",
        r#"{"steps":[{"after_seconds":1,"action":"cancel"},{"after_seconds":5,"action":"slip","verdict":"good"}]}"#,
    ),
    (
        "reversed",
        r#"{"steps":[{"after_seconds":1,"action":"slip","verdict":"good"},{"after_seconds":5,"action":"reverse"}]}"#,
    ),
    (
        "seven-fills",
        r#"{"steps":[{"after_seconds":1,"action":"fill","parts":7},{"after_seconds":1,"action":"fill","parts":6},
            {"after_seconds":1,"action":"fill","parts":5},{"after_seconds":1,"action":"fill","parts":4},
            {"after_seconds":1,"action":"fill","parts":3},{"after_seconds":1,"action":"fill","parts":2},
            {"after_seconds":1,"action":"fill","parts":1}]}"#,
    ),
    (
        "part-paid-expiry",
        r#"{"steps":[{"after_seconds":1,"action":"fill","parts":3},{"after_seconds":5,"action":"expire"}]}"#,
    ),
];

impl FromStr for OrderScript {
    type Err = String;

    /// Parses a script's name, or its JSON.
    fn from_str(text: &str) -> Result<Self, String> {
        let named = NAMED_SCRIPTS.iter().find(|(name, _)| *name == text);
        if named.is_none() && !text.trim_start().starts_with('{') {
            let names: Vec<_> = NAMED_SCRIPTS.iter().map(|(name, _)| *name).collect();
            return Err(format!("no script is named `{text}`; give JSON or: {}", names.join(", ")));
        }
        serde_json::from_str(named.map_or(text, |(_, json)| json))
            .map_err(|error| error.to_string())
    }
}

impl OrderScript {
    /// A withdrawal without a script is paid in one fill.
    pub(super) fn with_single_fill() -> Self {
        let steps = vec![ScriptStep { after_seconds: 2, action: ScriptAction::Fill { parts: 1 } }];
        Self { steps, ..Self::default() }
    }

    pub(super) fn generate_for_deposit(rng: &mut Rng) -> Self {
        use {ScriptAction::*, SlipVerdict::*};
        let settle = Settle { transferred_minor: None };
        let slip = |verdict| Slip { verdict };
        let waiting = rng.u8(..4) == 0;
        let mut actions = Vec::from_iter((waiting && rng.u8(..4) > 0).then_some(Match));
        actions.extend(match rng.u8(..12) {
            0 => vec![Expire],
            1 => vec![Cancel],
            2 => vec![Expire, slip(Good)],
            3 => vec![Cancel, slip(Good)],
            4 => vec![slip(Unreadable), slip(Good)],
            5 => vec![slip(WrongName), settle],
            6 => vec![slip(Duplicate), Cancel],
            7 => vec![slip(Good), Reverse],
            _ => vec![slip(Good)],
        });
        Self {
            waiting,
            legs: Some(rng.u8(1..=3)),
            transferred_percent: (rng.u8(..4) == 0).then(|| rng.u16(33..=150)),
            external: rng.bool(),
            steps: generate_steps(actions, rng),
            ..Self::default()
        }
    }

    pub(super) fn generate_for_withdrawal(rng: &mut Rng) -> Self {
        let fills = rng.u8(1..=7);
        let mut actions: Vec<_> =
            (1..=fills).rev().map(|parts| ScriptAction::Fill { parts }).collect();
        if rng.u8(..4) == 0 {
            actions.truncate(rng.usize(..actions.len()));
            actions.push(ScriptAction::Expire);
        }
        Self { steps: generate_steps(actions, rng), ..Self::default() }
    }
}

// Most steps have no delay, so that the first webhook can arrive before the response to the create call.
fn generate_steps(actions: Vec<ScriptAction>, rng: &mut Rng) -> Vec<ScriptStep> {
    let step = |action| ScriptStep { after_seconds: u32::from(rng.u8(..4) == 0), action };
    actions.into_iter().map(step).collect()
}
