//! The add-ons' charts and manifests in a backup.

use std::fs;

use evenkeel_pki::sha256;

use crate::fixture::{Fixture, snapshot};

#[test]
fn content_comes_back_and_a_copy_that_was_damaged_before_the_backup_is_noticed() {
    let mut fixture = Fixture::new();
    let content = snapshot(100 << 10);
    let digest = sha256(&content);
    fixture.manifest.content.insert(digest);
    let back_up = |content: &[u8]| {
        fs::write(fixture.path(&digest.to_string()), content).unwrap();
        let mut backup = Vec::new();
        fixture.write(&mut backup).unwrap();
        fixture.open(&backup, None)
    };
    assert_eq!(fs::read(&back_up(&content).unwrap().content[&digest]).unwrap(), content);
    let error = back_up(&content[1..]).map(drop).unwrap_err();
    assert!(error.to_string().contains(&format!("content-{digest}.gz does not match")), "{error}");
}
