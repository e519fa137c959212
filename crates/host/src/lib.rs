//! The machine: files, processes, mounts, links and facts. It acts and observes, and decides nothing.

pub mod files;
