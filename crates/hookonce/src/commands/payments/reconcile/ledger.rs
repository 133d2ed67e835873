//! A route's effects, grouped by key.

use std::collections::HashMap;

use hookonce_admin::api::reconciliation::EffectView;
use hookonce_core::delivery::DeliveryState;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use rust_decimal::Decimal;

/// The inclusive range of days to compare. A bound of `None` is unbounded.
#[derive(Clone, Copy)]
pub struct DateRange {
    pub first: Option<Date>,
    pub last: Option<Date>,
}

pub struct Ledger {
    pub span: DateRange,
    zone: TimeZone,
    minor_digits: u32,
    pub entries_by_key: HashMap<String, LedgerEntry>,
}

/// The gateway's record of one key.
#[derive(Default)]
pub struct LedgerEntry {
    /// The sum delivered within `span`.
    pub sum_in_range: Option<DatedSum>,
    /// The sum delivered on each of [`DateRange::get_adjacent_days`]. A bank may date a payment that
    /// was made around midnight differently.
    pub adjacent_sums: [Option<DatedSum>; 2],
    /// The days within `span` on which the key has a delivery.
    pub days: Vec<Date>,
    /// The state of a delivery that has had no effect.
    pub undelivered_state: Option<DeliveryState>,
    pub is_resent: bool,
    is_balance: bool,
    /// The ordinal of the earliest stored delta, and the balance before that delta.
    opening_balance: Option<(i64, Decimal)>,
}

#[derive(Clone, Copy)]
pub struct DatedSum {
    pub day: Date,
    /// In major units.
    pub amount: Option<Decimal>,
}

impl DateRange {
    pub fn contains_day(self, day: Date) -> bool {
        self.first.is_none_or(|first| first <= day) && self.last.is_none_or(|last| day <= last)
    }

    pub fn clamp_day(self, day: Date) -> Date {
        day.max(self.first.unwrap_or(day)).min(self.last.unwrap_or(Date::MAX))
    }

    /// The day before the span and the day after it.
    pub fn get_adjacent_days(self) -> [Option<Date>; 2] {
        [self.first.map(Date::yesterday), self.last.map(Date::tomorrow)].map(|day| day?.ok())
    }

    fn with_adjacent_days(self) -> DateRange {
        let [first, last] = self.get_adjacent_days();
        DateRange { first, last }
    }
}

impl DatedSum {
    pub fn merge_sum(self, other: DatedSum) -> DatedSum {
        let amount = self.amount.zip(other.amount).map(|(left, right)| left.saturating_add(right));
        DatedSum { day: self.day.min(other.day), amount }
    }
}

impl Ledger {
    pub fn new(span: DateRange, zone: TimeZone, minor_digits: u32) -> Ledger {
        Ledger { span, zone, minor_digits, entries_by_key: HashMap::new() }
    }

    /// Returns the earliest creation time of the effects to fetch.
    pub fn get_since_ms(&self) -> Option<i64> {
        let start =
            self.span.with_adjacent_days().first?.to_zoned_datetime(self.zone.clone()).ok()?;
        Some(start.timestamp().as_millisecond())
    }

    pub fn add_effect(&mut self, effect: EffectView) {
        let time = Timestamp::from_millisecond(effect.time_ms).unwrap_or_default();
        let day = self.zone.to_datetime(time).date();
        if !self.span.with_adjacent_days().contains_day(day) {
            return;
        }
        let to_major_units = |minor| Decimal::new(minor, self.minor_digits);
        let entry = self.entries_by_key.entry(effect.key).or_default();
        entry.is_balance = effect.change.is_some();
        entry.is_resent |= effect.resent;
        if let Some([ordinal, delta, total]) = effect.change.filter(|_| self.span.first.is_none())
            && entry.opening_balance.is_none_or(|(earliest, _)| ordinal < earliest)
        {
            entry.opening_balance = Some((ordinal, to_major_units(total) - to_major_units(delta)));
        }
        if self.span.contains_day(day) && !entry.days.contains(&day) {
            entry.days.push(day);
        }
        if effect.state != DeliveryState::Delivered {
            entry.undelivered_state = Some(effect.state);
            return;
        }
        let value = effect.value.and_then(|value| value.parse().ok());
        let amount = effect.change.map(|[_, delta, _]| to_major_units(delta)).or(value);
        let adjacent_index =
            self.span.get_adjacent_days().iter().position(|other| *other == Some(day));
        let slot =
            adjacent_index.map_or(&mut entry.sum_in_range, |index| &mut entry.adjacent_sums[index]);
        let sum = DatedSum { day, amount };
        *slot = Some(slot.map_or(sum, |earlier| earlier.merge_sum(sum)));
    }
}

impl LedgerEntry {
    /// Returns `sum` plus the opening balance. If `span.first` is `None`, that is the whole balance,
    /// including imported and pruned deltas.
    pub fn get_total_amount(&self, sum: DatedSum) -> Option<Decimal> {
        Some(
            sum.amount?
                .saturating_add(self.opening_balance.map_or(Decimal::ZERO, |(_, before)| before)),
        )
    }

    /// Whether `sum` has a net effect. A reversed credit has none.
    pub fn has_net_effect(&self, sum: DatedSum) -> bool {
        !(self.is_balance && self.get_total_amount(sum) == Some(Decimal::ZERO))
    }
}
