//! Reads the objects that `network explain` needs.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_api::{layout::Layout, membership::Role};
use evenkeel_plan::network::policy::explain::{KINDS, Objects};
use kube::api::ListParams;
use tokio::time::timeout;

use super::cluster_objects::connect;
use crate::clients::{
    RequestContext,
    kube_api::{api, list_page},
    plain::Plain,
};

const PAGE: u32 = 500;
const PAGE_WITHIN: Duration = Duration::from_secs(30);

/// For a controller.
pub async fn read(layout: &Layout) -> Result<Objects> {
    let client = connect(layout, Role::Controller).await?;
    let mut objects = Objects::default();
    for (api_version, kind) in KINDS {
        let api = api(&client, api_version, kind, None);
        let mut next = Some(ListParams::default().limit(PAGE));
        while let Some(params) = next {
            let page = timeout(PAGE_WITHIN, list_page::<Plain>(&api, &params)).await;
            let page = page.context("the API does not answer")?.failed_to(&format!("list each {kind}"))?;
            for object in page.items {
                objects.add(kind, &object.into()).with_context(|| format!("cannot read a {kind}"))?;
            }
            next = page.next;
        }
    }
    Ok(objects)
}
