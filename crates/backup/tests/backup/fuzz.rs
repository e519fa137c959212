//! Whoever can write a backup can give it right digests. It is then refused with a hint, or opens.

use std::ops::Range;

use evenkeel_config::{Component, Sha256};
use ring::digest::{SHA256, digest};

use crate::{
    fixture::{Fixture, Parts, repacked, snapshot},
    mutate,
};

/// The manifest, the secrets and the node.
const TEXTS: usize = 3;

fn with_right_digests(parts: &mut Parts) {
    let ((_, sums), covered) = parts.split_last_mut().unwrap();
    let sum = |bytes| Sha256(digest(&SHA256, bytes).as_ref().try_into().unwrap());
    *sums = covered.iter().map(|(name, bytes)| format!("{}  {name}\n", sum(bytes))).collect::<String>().into();
}

fn fuzz(seeds: Range<u64>) {
    let mut fixture = Fixture::new();
    fixture.databases.insert(Component::Etcd, snapshot(4096));
    let good = fixture.bytes();
    let mut opened = 0;
    let archive = zstd::decode_all(&good[..]).unwrap();
    for seed in seeds.clone() {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes = match random.u8(..4) {
            0 => zstd::encode_all(&mutate::tar_header(&archive, &mut random)[..], 1).unwrap(),
            _ => repacked(&good, |parts| {
                let (_, text) = &mut parts[random.usize(..TEXTS)];
                *text = mutate::json(text, &mut random);
                with_right_digests(parts);
            }),
        };
        match fixture.open(&bytes, None) {
            Ok(_) => opened += 1,
            Err(error) => assert!(error.hint().is_some(), "seed {seed}: {error}"),
        }
    }
    assert!((1..seeds.count() / 2).contains(&opened), "{opened} opened");
}

#[test]
fn damaged_backups() {
    fuzz(0..400);
}

#[test]
#[ignore = "a long variation"]
fn many_more_damaged_backups_are_fuzzed() {
    fuzz(400..10_000);
}
