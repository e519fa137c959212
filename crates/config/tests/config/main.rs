//! The loader, as an operator meets it.

#![cfg(test)]

mod addons;
mod dual_stack;
mod flannel;
mod reading;
mod rules;
mod showing;
mod snapshots;

use std::io;

use evenkeel_config::{Config, Loaded, Problem};

const FULL: &str = include_str!("full.yaml");
const PEM: &str = "-----BEGIN CERTIFICATE-----\nQ0E=\n-----END CERTIFICATE-----\n";

fn load(text: impl AsRef<[u8]>) -> Result<Loaded, Vec<Problem>> {
    evenkeel_config::load("c.yaml", text.as_ref(), &|name| match name {
        "ca.pem" | "ca.crt" => Ok(PEM.replace('\n', "\r\n").into()),
        "key.pem" | "ca.key" => Ok(PEM.replace("CERTIFICATE", "EC PRIVATE KEY").into()),
        "password" => Ok("\u{feff}hunter 2\r\n".into()),
        "empty" => Ok("\n".into()),
        _ => Err(io::ErrorKind::NotFound.into()),
    })
}

#[track_caller]
fn config(text: impl AsRef<[u8]>) -> Config {
    load(text).unwrap().config
}

#[track_caller]
fn mistakes(text: impl AsRef<[u8]>) -> Vec<String> {
    load(text).unwrap_err().iter().map(Problem::to_string).collect()
}

/// Each text has exactly one mistake, whose report holds the given words.
#[track_caller]
fn refused(cases: &[(&str, &str)]) {
    let wrong: Vec<_> = cases
        .iter()
        .map(|(text, words)| (text, words, load(text).err().unwrap_or_default()))
        .filter(|(_, words, found)| !matches!(&found[..], [one] if one.to_string().contains(*words)))
        .map(|(text, words, found)| format!("{text:?}\n  wanted: {words}\n  found: {found:?}"))
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
