//! The work that can be slow. Each task makes one thing right, and does nothing when it is.

pub mod assets;
pub mod housekeeping;
pub mod images;
pub mod keys;
pub mod listener;
pub mod network;
pub mod node;
pub mod objects;
pub mod overlay;
pub mod reach;
pub mod record;
pub mod stop_pods;
pub mod talk;
pub mod verify;
