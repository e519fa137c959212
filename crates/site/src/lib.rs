//! A site: documents in Deckhand's format, or plain config files, from which one config is rendered. No I/O.

mod budget;
mod catalogue;
mod config;
mod document;
pub mod encryption;
mod findings;
mod generate;
mod layering;
mod path;
mod print;
mod read;
mod render;
mod schemas;
mod secrets;
mod substitution;
mod value;

pub use generate::Generated;
pub use print::Detail;
pub use read::{File, LARGEST_FILE, has_site_documents};
pub use render::{Missing, Site};
