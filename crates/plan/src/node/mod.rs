//! One node as a whole: its identity, preflight, status and reset.

pub mod address_change;
pub mod claims;
pub mod conditions;
pub mod disks;
pub mod end_of_life;
pub mod heartbeat;
pub mod identity;
pub mod memory_reservation;
pub mod new_ranges;
pub mod preflight;
pub mod repair_events;
pub mod repairs;
pub mod reset;
pub mod runtime_files;
pub mod secondary_address;
pub mod stages;
pub mod status;
pub mod stuck_pods;
