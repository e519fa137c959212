//! One file with every binary, for an air gap.
//!
//! It is a plain tar archive of `evenkeel-bundle.json` and one `sha256/DIGEST.zst` for each binary. Compressing
//! them one by one lets a node unpack on all its cores, and skip what it has.

mod read;
pub mod write;

use evenkeel_api::assets::AssetSet;
use serde::{Deserialize, Serialize};

pub(crate) use self::read::{is_replaced, unpack};
pub use self::write::write;

const MANIFEST: &str = "evenkeel-bundle.json";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u64,
    assets: AssetSet,
}

fn member(sha256: evenkeel_config::Sha256) -> String {
    format!("sha256/{sha256}.zst")
}
