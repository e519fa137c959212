//! Our encryption against the `age` binary, in both directions.

use std::fs;

use crate::fixture::Fixture;

#[test]
fn age_and_common_tools_take_ours_apart_with_any_one_key() {
    let fixture = Fixture::new();
    let keys = ["one", "other"].map(|name| fixture.key(name));
    let saved = fixture.save("saved", &keys.each_ref().map(|(_, public)| public.parse().unwrap())).unwrap();
    for (identity, _) in keys {
        fixture.sh(&format!("age -d -i {} saved | zstd -d | tar -x; sha256sum --check SHA256SUMS", identity.display()));
        assert!(fs::read(fixture.path("etcd.db")).unwrap() == fixture.databases[&"etcd".parse().unwrap()]);
        fixture.assert_is_whole(&fixture.open(&fs::read(&saved).unwrap(), Some(&identity)).unwrap());
    }
}

#[test]
fn what_age_has_encrypted_opens_with_a_file_of_several_keys() {
    let fixture = Fixture::new();
    let [_, (_, public), (_, anothers)] = ["unused", "own", "anothers"].map(|name| fixture.key(name));
    fixture.save("plain", &[]).unwrap();
    fixture.sh(&format!("age -r {anothers} -r {public} -o encrypted plain; cat unused own | sed 's/$/\\r/' > keys"));
    let encrypted = fs::read(fixture.path("encrypted")).unwrap();
    fixture.assert_is_whole(&fixture.open(&encrypted, Some(&fixture.path("keys"))).unwrap());
}

#[test]
fn a_key_file_may_be_utf_16_but_must_be_text() {
    let fixture = Fixture::new();
    let (identity, public) = fixture.key("own");
    let encrypted = fs::read(fixture.save("saved", &[public.parse().unwrap()]).unwrap()).unwrap();
    let text = format!("\u{feff}{}", fs::read_to_string(&identity).unwrap());
    fs::write(&identity, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    fixture.assert_is_whole(&fixture.open(&encrypted, Some(&identity)).unwrap());

    fs::write(&identity, b"caf\xe9").unwrap();
    let error = fixture.open(&encrypted, Some(&identity)).unwrap_err().to_string();
    assert!(error.ends_with("this is not UTF-8 text"), "{error}");
}

#[test]
fn no_key_the_wrong_key_and_the_public_half_each_get_their_own_answer() {
    let fixture = Fixture::new();
    let [(_, public), (wrong, _)] = ["own", "wrong"].map(|name| fixture.key(name));
    let encrypted = fs::read(fixture.save("saved", &[public.parse().unwrap()]).unwrap()).unwrap();
    fs::write(fixture.path("public"), public).unwrap();
    assert!(fixture.refusal(&encrypted, None).ends_with("is encrypted"));
    assert!(fixture.refusal(&encrypted, Some(&wrong)).starts_with("the key does not open"));
    assert!(fixture.refusal(&encrypted, Some(&fixture.path("public"))).ends_with("holds no age private key"));
}
