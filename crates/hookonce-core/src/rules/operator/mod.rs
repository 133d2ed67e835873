//! Decisions about operator actions. The store loads what each function needs and writes its result.

mod action;
mod discard;
mod once_key;
mod replay;
mod reroute;

pub use action::{
    ActionContext, ActionError, ActionPlan, AppliedStatus, OperatorAction, ReceiptQuery,
    ReceiptStatus, plan_action, plan_receipt_query, rerender_delivery,
};
pub use discard::{
    Correction, Rollback, issue_correction, plan_rollback, report_failed_correction,
};
pub use once_key::{can_preempt_once_key, is_fulfilled_by, release_once_key};
pub use replay::{EffectHistory, ReplayContext, ReplayError, ReplayOptions, plan_replay};
pub use reroute::{
    RerouteError, RerouteRequest, finish_reroute, is_stored_id_final,
    validate_no_discarded_payment, validate_reroute,
};

/// How the operator selected the targets of an action.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    /// An explicit decision about one item, which is required to release a held one.
    ByNumber,
    ByFilter,
}
