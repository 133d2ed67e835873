//! Metadata entries: small named values in the table `facts`.

use crate::backend::sql::{Sql, values};
use crate::writer::transaction::Txn;
use crate::{Result, Store, build_corruption_error};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MetadataEntry {
    pub value: String,
    /// When it was set.
    pub updated_ms: i64,
}

pub fn load_metadata(sql: &mut dyn Sql, name: &str) -> Result<Option<MetadataEntry>> {
    let select = "SELECT value, at_ms FROM facts WHERE name = ?1";
    Ok(sql
        .collect_rows(select, &values![name], |row| {
            Ok(MetadataEntry { value: row.take_value()?, updated_ms: row.take_value()? })
        })?
        .pop())
}

pub fn load_json<T: serde::de::DeserializeOwned>(
    sql: &mut dyn Sql,
    name: &str,
) -> Result<Option<T>> {
    let decode = |metadata: MetadataEntry| {
        serde_json::from_str(&metadata.value)
            .map_err(|_| build_corruption_error(&format!("the fact `{name}`")))
    };
    load_metadata(sql, name)?.map(decode).transpose()
}

impl Txn<'_> {
    pub fn save_json_metadata(&mut self, name: &str, value: &impl serde::Serialize) -> Result<()> {
        self.set_metadata(
            name,
            &serde_json::to_string(value).expect("plain data always serialises"),
        )
    }

    pub fn set_metadata(&mut self, name: &str, value: &str) -> Result<()> {
        let upsert = "INSERT INTO facts VALUES (?1, ?2, ?3) ON CONFLICT (name) DO UPDATE SET value = ?2, at_ms = ?3";
        let now_ms = self.now_ms();
        self.get_sql().execute_statement(upsert, &values![name, value, now_ms]).map(drop)
    }

    pub fn delete_metadata(&mut self, name: &str) -> Result<()> {
        self.get_sql()
            .execute_statement("DELETE FROM facts WHERE name = ?1", &values![name])
            .map(drop)
    }
}

impl Store {
    /// The key list that was last fetched from `url`.
    pub async fn get_signing_keys(&self, url: &str) -> Result<Option<MetadataEntry>> {
        let name = format!("keys:{url}");
        self.run_read(move |sql| load_metadata(sql, &name)).await
    }

    pub async fn save_signing_keys(&self, url: &str, list: String) -> Result<()> {
        let name = format!("keys:{url}");
        self.run_write(move |txn| txn.set_metadata(&name, &list)).await
    }
}
