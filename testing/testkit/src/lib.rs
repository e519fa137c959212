//! Faults, write loads and measurements on lab hosts, for the end-to-end tests and the benchmarks.
//!
//! Whatever `evenkeel lab chaos` needs too is in `evenkeel-chaos`, which this builds on. Nothing here is shipped.

pub mod api_writer;
pub mod etcd_faults;
pub mod etcd_writers;
pub mod etcdctl;
pub mod faults;
pub mod network_faults;
pub mod usage;
pub mod wait;
