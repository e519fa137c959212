//! Whatever a bundle holds, it is refused with a hint, or gives binaries that match their digests.

use std::{fs, ops::Range};

use crate::{
    fixture::{Fixture, Recorder, tar, untar},
    mutate,
};

const MANIFEST: &str = "evenkeel-bundle.json";

fn fuzz(seeds: Range<u64>) {
    let mut fixture = Fixture::new();
    let (path, _) = fixture.turn_to_bundle();
    let good = fs::read(&path).unwrap();
    let mut refusals = 0;
    for seed in seeds.clone() {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = good.clone();
        match random.u8(..6) {
            0 => bytes[random.usize(..good.len())] ^= 1 << random.u8(..8),
            1 => bytes.truncate(random.usize(..good.len())),
            2 => bytes = mutate::tar_header(&good, &mut random),
            _ => {
                let mut members = untar(&good);
                members.insert(MANIFEST.into(), mutate::json(&members[MANIFEST], &mut random));
                bytes = tar(&Vec::from_iter(members.iter().map(|(name, content)| (name.as_str(), content.clone()))));
            }
        }
        fs::write(&path, bytes).unwrap();
        let _ = fs::remove_dir_all(fixture.root());
        // The timeout applies to each case.
        fixture.seen = Recorder::new();
        match fixture.obtain() {
            Ok(set) => assert!(fixture.store.is_intact(&set), "seed {seed}"),
            Err(error) => {
                assert!(error.hint().is_some() && !error.to_string().contains('\u{1b}'), "seed {seed}: {error}");
                refusals += 1;
            }
        }
    }
    assert!(refusals > seeds.count() / 2);
}

#[test]
fn damaged_bundles() {
    fuzz(0..60);
}

#[test]
#[ignore = "a long variation"]
fn many_more_damaged_bundles_are_fuzzed() {
    fuzz(60..3_000);
}
