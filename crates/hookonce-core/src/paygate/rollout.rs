//! The guide's rule for sending more traffic to the gateway.

use std::collections::BTreeMap;

use jiff::civil::Date;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The window of the `under_review` rate in days, and the required number of matching days.
pub const GATE_DAYS: usize = 3;

/// What `reconcile` found for one route and day.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DayResult {
    #[schemars(with = "String")]
    pub day: Date,
    pub matched: u32,
    pub differences: u32,
    /// Whether the day was over when it was compared.
    pub finished: bool,
}

/// Counts consecutive matching days, backwards from the last compared day, which must be within `GATE_DAYS`
/// of `today`. A day without orders neither counts nor ends the sequence.
pub fn count_matching_days<'a>(
    results: impl IntoIterator<Item = &'a DayResult>,
    today: Date,
) -> usize {
    let mut days = BTreeMap::<Date, (bool, bool)>::new();
    for result in results.into_iter().filter(|result| result.finished) {
        let (matched, differs) = days.entry(result.day).or_default();
        *matched |= result.matched > 0;
        *differs |= result.differences > 0;
    }
    let mut day_count = 0;
    let mut later_day = today;
    let mut gap_days_max = GATE_DAYS as i64;
    for (day, (matched, differs)) in days.into_iter().rev() {
        if differs || later_day.duration_since(day).as_hours() > 24 * gap_days_max {
            break;
        }
        (day_count, later_day, gap_days_max) = (day_count + usize::from(matched), day, 1);
    }
    day_count
}

/// Returns why traffic must not be increased, or `None` if it may be.
pub fn find_hold_reason(
    deposit_count: usize,
    under_review_count: usize,
    matching_days: usize,
) -> Option<String> {
    Some(if deposit_count == 0 {
        format!("no deposit was paid in the last {GATE_DAYS} days")
    } else if under_review_count * 10 > deposit_count {
        "under_review is above 10%; check that payers pick their own account".into()
    } else if under_review_count * 20 >= deposit_count {
        "under_review is not yet under 5%".into()
    } else if matching_days < GATE_DAYS {
        format!("`hookonce reconcile` has matched {matching_days} of {GATE_DAYS} days running")
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thresholds_match_the_guide() {
        let reason = |reviews, days| find_hold_reason(1000, reviews, days).unwrap_or_default();
        assert!(reason(101, 3).contains("above 10%"));
        assert!(reason(100, 3).contains("not yet under 5%"));
        assert!(reason(50, 3).contains("not yet under 5%"));
        assert!(reason(49, 2).contains("2 of 3"));
        assert_eq!(find_hold_reason(1000, 49, 3), None);
        assert!(find_hold_reason(0, 0, 9).is_some());
    }

    #[test]
    fn matching_day_count_stops_at_a_difference_or_a_missing_day() {
        let count_days = |days: &[(i8, u32, u32)]| {
            let results = days.iter().map(|&(day, matched, differences)| DayResult {
                day: jiff::civil::date(2027, 1, day),
                matched,
                differences,
                finished: day < 10,
            });
            count_matching_days(&results.collect::<Vec<_>>(), jiff::civil::date(2027, 1, 10))
        };
        assert_eq!(count_days(&[(7, 1, 0), (8, 1, 0), (9, 1, 0), (10, 0, 1)]), 3);
        assert_eq!(count_days(&[(7, 1, 0), (8, 1, 0), (8, 1, 1), (9, 1, 0), (10, 1, 0)]), 1);
        assert_eq!(count_days(&[(6, 1, 0), (7, 1, 0), (9, 1, 0)]), 1);
        assert_eq!(count_days(&[(7, 1, 0), (8, 0, 0), (9, 1, 0)]), 2);
        assert_eq!(count_days(&[(4, 1, 0), (5, 1, 0), (6, 1, 0)]), 0);
    }
}
