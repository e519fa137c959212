//! A node's side of the feed: it asks for pages, and puts them together.

use evenkeel_api::network_policy::{Change, FeedRequest, Page, Position, Revisions};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Changes that must be applied together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    /// It replaces all that came before.
    pub is_snapshot: bool,
    pub revisions: Revisions,
    pages: Vec<Box<RawValue>>,
}

impl Update {
    /// Parses a page at a time, which bounds the memory that a large snapshot takes.
    pub fn for_each_change(&self, mut each: impl FnMut(Change)) -> serde_json::Result<()> {
        for page in &self.pages {
            serde_json::from_str::<Vec<Change>>(page.get())?.into_iter().for_each(&mut each);
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.pages.iter().all(|page| page.get() == "[]")
    }
}

#[derive(Debug, Default)]
pub struct Follower {
    position: Option<Position>,
    /// Those of the last whole update.
    revisions: Option<Revisions>,
    unfinished: Option<Update>,
    has_policies: bool,
}

impl Follower {
    /// Its first update is a snapshot that is no older than `revisions`.
    pub fn after(revisions: Option<Revisions>) -> Self {
        Self { revisions, ..Self::default() }
    }

    pub fn request(&self) -> FeedRequest {
        FeedRequest {
            position: self.position,
            revisions: self.revisions.clone(),
            is_up_to_date: self.position.is_some() && self.unfinished.is_none(),
            has_policies: self.has_policies,
        }
    }

    /// It is known from the first page on, before the policies themselves are.
    pub fn has_policies(&self) -> bool {
        self.has_policies
    }

    /// Returns the update that this page completes.
    pub fn accept(&mut self, page: Page) -> Option<Update> {
        self.has_policies = page.has_policies;
        self.position = Some(page.position?);
        if page.begins_snapshot {
            self.unfinished = Some(Update { is_snapshot: true, ..Update::default() });
        }
        self.unfinished.get_or_insert_default().pages.push(page.changes);
        let revisions = page.revisions?;
        self.revisions = Some(revisions.clone());
        Some(Update { revisions, ..self.unfinished.take()? })
    }
}
