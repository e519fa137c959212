//! What `site deploy` and its own copy on a host say to each other, in lines of JSON. Both are one version.

use std::time::Duration;

use evenkeel_api::membership::Role;
use evenkeel_config::{Config, Loaded, Secret};
use evenkeel_plan::site::{Binaries, Payload};
use serde::{Deserialize, Serialize};

/// The first line. Whatever the host's login prints comes before it.
pub const GREETING: &str = concat!("evenkeel: serving as version ", env!("CARGO_PKG_VERSION"));

/// Each is answered with a `Result` of what it names, or of `()`, and a `Failure`. Progress goes to stderr.
#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Request {
    /// Returns a `Survey`, after preflight on a blank host. `binaries` is for a host that `bootstraps`.
    Survey {
        /// The part of the site that this host may see.
        #[serde(rename = "share")]
        site: Loaded,
        role: Role,
        #[serde(rename = "founds")]
        bootstraps: bool,
        #[serde(rename = "programs")]
        binaries: Option<Binaries>,
    },
    /// Starts a member's agent.
    Wake,
    /// Returns a `Comparison`. `members` are the names of the site's hosts that are nodes.
    Compare {
        order: Order,
        members: Vec<String>,
    },
    /// Returns whether the host lacks the bundle. `own` has its Node document.
    LacksBundle {
        bundle: Payload,
        own: Config,
    },
    /// The bundle's bytes follow the line.
    TakeBundle {
        bundle: Payload,
        own: Config,
    },
    #[serde(rename = "Found")]
    Bootstrap {
        order: Order,
        own: Config,
    },
    /// `confirmed` are the removals that the operator has agreed to. Absent: any removal is agreed to.
    Apply {
        order: Order,
        confirmed: Option<Vec<String>>,
    },
    /// Returns a `Secret`.
    Token {
        role: Role,
        uses: u32,
    },
    Join {
        token: Secret,
        own: Loaded,
        timeout: Duration,
    },
    Remove {
        name: String,
        drain: bool,
        timeout: Duration,
    },
    /// Waits until this node works.
    Verify {
        timeout: Duration,
    },
    /// Waits for the add-ons, and until the cluster sees these nodes work.
    VerifyCluster {
        names: Vec<String>,
        timeout: Duration,
    },
    /// Returns a `Secret`.
    Kubeconfig,
}

/// The site that the leading host is to deploy, and how.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub site: Loaded,
    #[serde(rename = "programs")]
    pub binaries: Option<Binaries>,
    pub prunes: bool,
    pub timeout: Duration,
}
