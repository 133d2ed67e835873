//! Erasing the stored data of one person, one event, or one source's quarantine.

use hookonce_core::delivery::Seq;
use hookonce_store::{ErasedCalls, Page, SEARCHABLE_KEY_BYTES_MIN};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::actions::EVENT_BATCH_SIZE;
use super::bulk::{BulkProgress, BulkRequest};
use super::{ApiResult, EmptyBody, OperationRegistry};
use crate::AccessLevel::Write;
use crate::{AdminState, ApiError};

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "POST /api/erase",
        Write,
        "Erase one event, or a contact's or an object's, but not their keys",
        erase_by_filter,
    );
    api.add_operation(
        "POST /api/erase/quarantine",
        Write,
        "Erase the unresolved quarantined events of one source, but not their keys",
        erase_quarantine,
    );
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Person")]
pub struct ErasureFilter {
    /// A contact's key. The contact is also deleted.
    pub contact: Option<String>,
    /// An object's id.
    pub object: Option<String>,
    /// The object's source. Default: any.
    pub source: Option<String>,
    /// One event's sequence number.
    pub event: Option<Seq>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuarantineFilter {
    /// The source's name.
    pub source: String,
}

async fn erase_by_filter(
    admin: AdminState,
    (): (),
    bulk: BulkRequest<ErasureFilter, EmptyBody>,
) -> ApiResult<BulkProgress> {
    let store = &admin.store;
    let ErasureFilter { contact, object, source, event } = &bulk.filter;
    let progress = match (contact, object, source, event) {
        (Some(key), None, None, None) => {
            let select_page = |after| store.list_contact_events(key.clone(), after);
            let mut progress = erase_events(&admin, &bulk, select_page).await?;
            if progress.next.is_none() && key.len() < SEARCHABLE_KEY_BYTES_MIN {
                progress.notes.push(format!(
                    "A key of under {SEARCHABLE_KEY_BYTES_MIN} bytes could be anybody's, so events that only hold it were not looked for. Erase those by their object."
                ));
            }
            if !bulk.preview && progress.next.is_none() {
                progress.notes.extend(describe_calls(store.erase_calls_of_contact(key).await?));
                if store.delete_contact(key).await? {
                    // Omit `key` from the audit log, since it could identify the person.
                    store.record_action("erase", "a contact".into()).await?;
                    progress.notes.push("The contact is deleted.".into());
                }
            }
            progress
        }
        // Otherwise a misspelled source would look like a person with no stored data.
        (None, Some(_), Some(name), None) if !store.get_settings().sources.contains_key(name) => {
            return Err(ApiError::not_found(format!("there is no source `{name}`")));
        }
        (None, Some(id), _, None) => {
            let select_page = |_| async {
                let items = store.list_events_of_object(id.clone(), source.clone()).await?;
                Ok(Page { items, next: None })
            };
            let mut progress = erase_events(&admin, &bulk, select_page).await?;
            if !bulk.preview {
                let calls = store.erase_calls_of_order(id, source.as_deref()).await?;
                progress.notes.extend(describe_calls(calls));
            }
            progress
        }
        (None, None, None, Some(seq)) => {
            let select_page = |_| async {
                Ok(Page { items: vec![store.get_event(*seq).await?.record.seq], next: None })
            };
            erase_events(&admin, &bulk, select_page).await?
        }
        _ => {
            return Err(ApiError::bad_request(
                "give `filter` a `contact`, an `event`, or an `object` and perhaps its `source`",
            ));
        }
    };
    purge_files(&admin, bulk.preview, progress).await
}

async fn erase_quarantine(
    admin: AdminState,
    (): (),
    bulk: BulkRequest<QuarantineFilter, EmptyBody>,
) -> ApiResult<BulkProgress> {
    let store = &admin.store;
    let source = &bulk.filter.source;
    // A retired source is not in the settings, and can still have quarantined events.
    if bulk.cursor.is_none()
        && !store.get_settings().sources.contains_key(source)
        && !store.get_quarantine_usage().await?.contains_key(source)
    {
        return Err(ApiError::not_found(format!("there is no source `{source}`")));
    }
    let select_page = |after| store.list_unresolved_events(source.clone(), after);
    let progress = erase_events(&admin, &bulk, select_page).await?;
    purge_files(&admin, bulk.preview, progress).await
}

/// Erases the events that `select_page` lists after a given sequence number. The notes, also in a preview,
/// name each delivery that retains the content.
async fn erase_events<F: Default, C: Future<Output = hookonce_store::Result<Page<Seq>>>>(
    admin: &AdminState,
    bulk: &BulkRequest<F, EmptyBody>,
    select_page: impl Fn(Seq) -> C,
) -> ApiResult<BulkProgress> {
    let matched = Mutex::new(Vec::new());
    let select_and_record = |after, before| {
        let page = select_page(after);
        let matched = &matched;
        async move {
            let page = page.await?;
            let seqs = page.items.iter().copied().filter(|seq| *seq < before);
            matched.lock().extend(seqs);
            Ok(page)
        }
    };
    let erase_batch = |seqs| admin.store.erase_events(seqs);
    let mut progress =
        bulk.run_batches(admin, EVENT_BATCH_SIZE, select_and_record, erase_batch).await?;
    let matched: Vec<Seq> = matched.into_inner();
    for delivery in admin.store.list_deliveries_holding_content(&matched).await? {
        progress.notes.push(format!(
            "Delivery {0} to {1} ({2}) keeps the content of event {3} until it ends, and its next attempt or retry sends it. To drop it unsent, run `hookonce discard {0}`.",
            delivery.seq,
            delivery.destination,
            delivery.state.to_public().name(),
            delivery.event,
        ));
    }
    Ok(progress)
}

/// Purges the store's files, and adds a note where they may still hold the content.
async fn purge_files(
    admin: &AdminState,
    is_preview: bool,
    mut progress: BulkProgress,
) -> ApiResult<BulkProgress> {
    if is_preview {
        return Ok(progress);
    }
    let is_purged = admin.store.purge_deleted_content().await?;
    if progress.next.is_none() && admin.store.is_shared() {
        progress.notes.push(
            "PostgreSQL keeps the old row versions until it vacuums them, and in its WAL and WAL archives."
                .into(),
        );
    } else if progress.next.is_none() && !is_purged {
        progress.notes.push(
            "The store's files still hold the content: a long read, such as a backup, or a disk error blocks the checkpoint. It is overwritten within a minute after that ends."
                .into(),
        );
    }
    Ok(progress)
}

fn describe_calls(calls: ErasedCalls) -> impl Iterator<Item = String> {
    let count = calls.erased_count;
    let erased = (count > 0).then(|| format!("Bodies of outbound calls erased: {count}"));
    erased.into_iter().chain(calls.unresolved.into_iter().map(|seq| {
        format!("Outbound call {seq} is unresolved, so it keeps its body until it is resolved or its key expires.")
    }))
}
