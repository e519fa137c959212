//! Seeded faults on a lab cluster under load, and the checks that it must pass.
//!
//! A run is a sequence of rounds. In each, several faults overlap and then end. The cluster must then become healthy
//! with no command typed, run its pods, and hold every write that it has acknowledged. `schedule` and `checker`
//! are pure.

mod checker;
pub mod damage;
pub mod etcdctl;
mod fault;
mod fault_injector;
mod inspect;
mod load;
mod operation;
mod pods;
pub mod power_cut;
pub mod processes;
mod run;
mod schedule;
mod timeout;

pub use fault::{Corruption, Fault, Kind, Operation, Process};
pub use fault_injector::{end_all_faults, start_fault};
pub use run::{Chaos, Options, Report};
pub use schedule::Round;
