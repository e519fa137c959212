//! Bounds what a site renders to. Inheritance and substitution multiply values, so a small one could fill the memory.

use crate::{
    findings::Fault,
    path::{DEEPEST, Path},
    value::Value,
};

const LARGEST_DOCUMENT: usize = 32 << 20;
const LARGEST_SITE: usize = 1 << 30;

/// The bytes spent so far.
#[derive(Default)]
pub struct Budget {
    document: usize,
    site: usize,
}

impl Budget {
    pub fn begin_document(&mut self) {
        self.document = 0;
    }

    pub fn is_spent(&self) -> bool {
        self.site > LARGEST_SITE
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_spent() || self.document > LARGEST_DOCUMENT
    }

    pub fn spend_on_site(&mut self, bytes: usize, line: u64) -> Result<(), Fault> {
        self.site += bytes;
        let too_large = || {
            Fault::new(line, "the site is too large: it renders to over 1 GiB", "check that these are the right files")
        };
        if self.is_spent() { Err(too_large()) } else { Ok(()) }
    }

    pub fn spend(&mut self, bytes: usize, line: u64) -> Result<(), Fault> {
        self.document += bytes;
        if self.document > LARGEST_DOCUMENT {
            let message = format!("the document is too large: it renders to over {} MiB", LARGEST_DOCUMENT >> 20);
            return Err(Fault::new(line, message, "look for substitutions that multiply a value"));
        }
        self.spend_on_site(bytes, line)
    }

    pub fn spend_on_copy(&mut self, value: &Value, to: &Path, line: u64) -> Result<(), Fault> {
        let (weight, depth) = value.extent();
        if depth + to.0.len() > DEEPEST {
            let message = format!("the document nests too deeply: it renders to over {DEEPEST} levels");
            return Err(Fault::new(line, message, "look for substitutions that wrap a value again and again"));
        }
        self.spend(weight + to.weight(), line)
    }
}
