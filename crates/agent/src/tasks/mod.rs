//! The work that can be slow. Each task makes one thing right, and does nothing when it is.

pub mod anchor;
pub mod assets;
pub mod assignment;
pub mod collect;
pub mod epoch;
pub mod events;
pub mod housekeeping;
pub mod images;
pub mod keys;
pub mod leadership;
pub mod listener;
pub mod metrics;
pub mod network;
pub mod node;
pub mod objects;
pub mod original;
pub mod overlay;
pub mod reach;
pub mod record;
pub mod snapshots;
pub mod stop_pods;
pub mod talk;
pub mod upkeep;
pub mod verify;
pub mod volume_mounts;
pub mod volumes;
