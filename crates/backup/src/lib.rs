//! The backup file, which holds all that a new host needs: writing it, reading it, and the places that keep it.
//!
//! It is a tar archive in zstd, in age if it is encrypted, so that common tools can take it apart. Everything is
//! streamed, and every function blocks.

mod backup_store;
mod disk;
mod encryption;
mod error;
mod format;
mod read;
mod remote;
mod write;

pub use backup_store::{BackupStore, Kept, newest};
pub use disk::{Reserve, is_on_network, save, spool};
pub use error::Error;
pub use format::{FORMAT, Maker, Manifest};
pub use read::{Opened, open};
pub use remote::{fetch, is_s3, upload, upload_file};
pub use write::{Contents, Database};
