//! Counters that are updated with every commit, so that no query has to count millions of rows.

use hookonce_core::delivery::DeliveryState;

use crate::backend::sql::{Sql, values};
use crate::writer::transaction::Txn;
use crate::{Result, Store};

/// How many events a source has stored, by its stored name.
pub const EVENT_COUNTER: &str = "events";
/// How many `once` keys and deltas a scope has issued or imported.
pub const ISSUED_COUNTER: &str = "remembered";

/// Counts by counter and name. A delivery state's name counts a destination's deliveries.
#[derive(Debug, Default)]
pub struct StoredCounters(Vec<(String, String, i64)>);

impl StoredCounters {
    pub fn get_delivery_count(&self, destination: &str, state: DeliveryState) -> i64 {
        self.get_count(state.name(), destination)
    }

    pub(crate) fn get_count(&self, counter: &str, name: &str) -> i64 {
        self.list_counts(counter).find(|(other, _)| *other == name).map_or(0, |(_, count)| count)
    }

    pub(crate) fn list_counts(&self, counter: &str) -> impl Iterator<Item = (&str, i64)> {
        self.0
            .iter()
            .filter(move |(other, _, count)| other == counter && *count != 0)
            .map(|(_, name, count)| (&**name, *count))
    }

    pub(crate) fn add_count(&mut self, counter: &str, name: &str, count: i64) {
        match self.0.iter_mut().find(|row| row.1 == name && row.0 == counter) {
            Some(row) => row.2 += count,
            None => self.0.push((counter.into(), name.into(), count)),
        }
    }

    pub(crate) fn load_counters(sql: &mut dyn Sql) -> Result<StoredCounters> {
        let sums =
            "SELECT counter, name, CAST(sum(n) AS BIGINT) FROM tallies GROUP BY counter, name";
        sql.collect_rows(sums, &[], |row| {
            Ok((row.take_value()?, row.take_value()?, row.take_value()?))
        })
        .map(StoredCounters)
    }
}

impl Store {
    pub async fn get_counters(&self) -> Result<StoredCounters> {
        self.run_read(StoredCounters::load_counters).await
    }
}

impl Txn<'_> {
    pub fn save_counters(&mut self) -> Result<()> {
        let changes = std::mem::take(&mut self.counters);
        let rows = changes
            .0
            .iter()
            .filter(|row| row.2 != 0)
            .flat_map(|(counter, name, count)| values![counter, name, *count]);
        self.get_sql().insert_rows("tallies", "counter, name, n", &rows.collect::<Vec<_>>())
    }

    pub fn compact_counters(&mut self) -> Result<()> {
        self.save_counters()?;
        self.counters = StoredCounters::load_counters(self.get_sql())?;
        self.get_sql().execute_statement("DELETE FROM tallies", &[]).map(drop)
    }
}
