//! Whatever is wrong with a file, it is refused, and the reason is told.

use std::fs;

use evenkeel_config::Component;

use crate::fixture::{Fixture, Parts, repacked, snapshot};

/// Every place near either end, where the framing is, and some between.
fn places(size: usize) -> impl Iterator<Item = usize> {
    (0..size).filter(move |at| *at < 200 || size - at <= 40 || at % 4099 == 0)
}

#[test]
fn a_file_that_is_cut_short_or_has_a_flipped_bit_is_refused() {
    let fixture = Fixture::new();
    let (identity, public) = fixture.key("key");
    let encrypted = fs::read(fixture.save("encrypted", &[public.parse().unwrap()]).unwrap()).unwrap();
    for (good, identity) in [(fixture.bytes(), None), (encrypted, Some(&*identity))] {
        for at in places(good.len()) {
            fixture.refusal(&good[..at], identity);
            let mut flipped = good.clone();
            flipped[at] ^= 1 << (at % 8);
            match fixture.open(&flipped, identity) {
                // Some of zstd's bits, such as those of its window's size, change nothing that comes out.
                Ok(opened) if identity.is_none() => fixture.assert_is_whole(&opened),
                outcome => assert!(outcome.is_err_and(|error| error.is_bad_input()), "byte {at}"),
            }
        }
        assert!(fixture.refusal(&good[..good.len() / 2], identity).contains("cut short"));
        assert!(fixture.refusal(&[&good[..], b"more"].concat(), identity).contains("is damaged"));
        assert!(fixture.refusal(&good.repeat(2), identity).contains("is damaged"));
    }
}

#[test]
fn every_part_is_under_a_digest() {
    let fixture = Fixture::new();
    let good = fixture.bytes();
    fixture.assert_is_whole(&fixture.open(&repacked(&good, |_| ()), None).unwrap());
    let refusal = |change: &dyn Fn(&mut Parts)| fixture.refusal(&repacked(&good, change), None);
    for text in [0, 1, 2, 5] {
        assert!(refusal(&|parts| parts[text].1.push(b' ')).contains("does not match its digest"));
    }
    assert!(refusal(&|parts| parts[3].1 = snapshot(8192)).contains("does not match its digest"));
    assert!(refusal(&|parts| parts[4].1[100] ^= 1).contains("etcd-events.db does not match etcd's digest"));
    assert!(refusal(&|parts| drop(parts.remove(4))).contains("etcd-events.db is missing"));
    assert!(refusal(&|parts| drop(parts.pop())).contains("SHA256SUMS is missing"));
    assert!(refusal(&|parts| parts.push(("more".into(), vec![1]))).contains("something follows"));
    assert!(refusal(&|parts| parts[1].1.truncate(900)).ends_with("secrets.json cannot be read"));
}

#[test]
fn parts_that_do_not_belong_together_are_refused() {
    let changes: [fn(&mut Fixture); 2] = [
        |fixture| fixture.secrets.cluster_id = "another".into(),
        |fixture| fixture.manifest.revisions.retain(|member, _| *member != Component::Etcd),
    ];
    for change in changes {
        let mut fixture = Fixture::new();
        change(&mut fixture);
        assert!(fixture.refusal(&fixture.bytes(), None).contains("do not belong together"));
    }
}

#[test]
fn a_newer_format_is_told_from_damage_whatever_it_holds() {
    let fixture = Fixture::new();
    let newer = repacked(&fixture.bytes(), |parts| *parts = vec![(parts[0].0.clone(), br#"{"format": 2}"#.into())]);
    assert!(fixture.refusal(&newer, None).ends_with("written by a newer evenkeel, in format 2"));
}

#[test]
fn other_files_are_not_backups() {
    let fixture = Fixture::new();
    let other_archive = repacked(&fixture.bytes(), |parts| parts[0].0 = "README".into());
    for other in [b"kind: Cluster\n".into(), snapshot(4096), other_archive] {
        assert!(fixture.refusal(&other, None).ends_with("is not a backup by evenkeel"));
    }
    assert!(fixture.refusal(b"", None).ends_with("it is empty"));
    for path in [fixture.path("absent"), fixture.path("")] {
        assert!(evenkeel_backup::open(&path, None, &fixture.path("opened")).unwrap_err().is_bad_input());
    }
}
