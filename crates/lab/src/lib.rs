//! Throwaway hosts on one machine, made of namespaces.
//!
//! Each [`Host`] has its own processes, network, mounts, cgroups and disk, and borrows the machine's kernel and
//! programs. The hosts of a [`Lab`] share one switch: `nN` is at `10.77.0.N`, and the switch itself at [`SWITCH`].
//! With IPv6 they are at `fd00:77::N` and [`SWITCH_V6`]. Everything here needs root.
//!
//! ```no_run
//! use evenkeel_lab::{Init, Lab, Share, Spec};
//!
//! # fn main() -> anyhow::Result<()> {
//! let spec = Spec {
//!     init: Init::Systemd,
//!     shares: vec![Share::read_only("assets.bundle", "/bundle")],
//!     ..Spec::default()
//! };
//! // The lab goes away when it is dropped, and when this process is killed.
//! let lab = Lab::temporary("target/debug/evenkeel".as_ref(), &spec)?;
//! let host = lab.host(1)?;
//! host.write("/root/cluster.yaml", "kind: Cluster")?;
//! host.sh("evenkeel up --bundle /bundle")?.success()?;
//!
//! let check = host.spawn(["evenkeel", "check"])?;
//! host.power_off()?;
//! assert_ne!(check.wait()?.status, 0);
//! host.power_on()?;
//!
//! // Sockets stay in the network where they were made, so any thread can serve this one.
//! let listener = lab.on_switch(|| std::net::TcpListener::bind((evenkeel_lab::SWITCH, 8080)))??;
//! let stream = host.on_network(|| std::net::TcpStream::connect("127.0.0.1:6443"))??;
//! # Ok(())
//! # }
//! ```
//!
//! A lab is a directory and a few processes, each an [`internal::Role`] of the `evenkeel` program: one keeper, which
//! holds the switch, and for each running host a power supply, which is the parent of the host's process 1.

mod cgroups;
mod claim;
mod daemon;
mod directory;
mod disk;
mod enter;
mod forward;
mod host;
mod host_files;
mod image;
mod init;
pub mod internal;
mod keeper;
mod lab;
mod mounts;
mod network;
mod power;
mod run;
mod spec;
mod sys;
mod wait;

pub use directory::DIRECTORY_VARIABLE;
pub use host::Host;
pub use lab::Lab;
pub use network::{Loss, MACHINE, SWITCH, SWITCH_V6};
pub use run::{Finished, Running};
pub use rustix::process::Signal;
pub use spec::{Families, Init, Name, Share, Spec};
