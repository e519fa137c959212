//! What is refused before anything is fetched.

use evenkeel_api::assets::{Arch, AssetRequest, Source};
use evenkeel_assets::{bundle_source, check_request, describe_source, releases};
use evenkeel_config::{Artifact, Download, Sha256};

fn upstream(kubernetes: Option<&str>) -> AssetRequest {
    let kubernetes = kubernetes.map(|version| version.parse().unwrap());
    AssetRequest { kubernetes, ..AssetRequest::new(Source::Upstream) }
}

#[test]
fn every_pinned_kubernetes_is_complete_on_both_architectures() {
    let versions = |artifact, arch| Vec::from_iter(releases::pins(artifact, arch).into_iter().map(|pin| pin.0));
    let kubernetes = versions(Artifact::Kubelet, Arch::Amd64);
    for arch in [Arch::Amd64, Arch::Arm64] {
        for artifact in releases::ARTIFACTS {
            assert_eq!(versions(artifact, arch), versions(artifact, Arch::Amd64), "{artifact:?}");
            for version in kubernetes.iter().chain([&releases::UPSTREAM_KUBERNETES]) {
                let default = releases::default_version(artifact, *version);
                assert!(versions(artifact, arch).contains(&default), "{artifact:?} {default}");
            }
        }
    }
    for minor in 32..=37 {
        assert!(kubernetes.iter().any(|version| version.minor == minor), "1.{minor}");
    }
    let pins =
        releases::ARTIFACTS.into_iter().flat_map(|a| [Arch::Amd64, Arch::Arm64].map(|arch| releases::pins(a, arch)));
    let lines = include_str!("../../src/pins.txt").lines().filter(|line| !line.starts_with('#'));
    assert_eq!(pins.flatten().count(), lines.count(), "a line of the pins cannot be read");
}

#[test]
fn a_version_needs_no_pin_and_only_one_that_is_too_old_is_refused() {
    for version in ["1.34.9", "1.32", "1.40"] {
        let mut request = upstream(Some(version));
        request.binaries.insert(Artifact::Etcd, Download { version: "3.5.1".parse().ok(), ..Download::default() });
        assert_eq!(check_request(&request), []);
    }
    assert_eq!(
        Vec::from_iter(check_request(&upstream(Some("1.4"))).iter().map(ToString::to_string)),
        ["kubernetes.version: Kubernetes 1.4 is not supported; choose 1.32 or a later minor version"]
    );
}

#[test]
fn an_own_url_needs_a_digest_and_a_known_scheme() {
    for (url, sha256, path) in [
        ("https://example.test/runc", None, "assets.programs.runc.sha256"),
        ("ftp://example.test/runc", Some(Sha256([1; 32])), "assets.programs.runc.url"),
        ("file://relative/runc", Some(Sha256([1; 32])), "assets.programs.runc.url"),
    ] {
        let mut request = upstream(None);
        request.binaries.insert(Artifact::Runc, Download { url: url.parse().ok(), sha256, version: None });
        assert_eq!(Vec::from_iter(check_request(&request).into_iter().map(|problem| problem.path)), [path]);
    }
}

#[test]
fn a_bundle_is_a_path_or_a_url_with_a_digest() {
    let one = Sha256([1; 32]);
    let other = Sha256([2; 32]);
    let bundle = |location: &str, sha256| Ok(Source::Bundle { location: location.into(), sha256 });
    let here = std::env::current_dir().unwrap().join("a#b");
    assert_eq!(bundle_source("a#b", None), bundle(here.to_str().unwrap(), None));
    assert_eq!(bundle_source("file:///srv/a%20b", Some(one)), bundle("/srv/a b", Some(one)));
    let url = "https://me:s3cret@example.test/b?key=s3cret";
    assert_eq!(bundle_source(&format!("{url}#sha256={one}"), None), bundle(url, Some(one)));
    assert_eq!(describe_source(&bundle_source(url, Some(one)).unwrap()), "the bundle https://example.test/b");
    for (text, sha256, words) in [
        (url.into(), None, "needs a digest"),
        (format!("{url}#sha256={one}"), Some(other), "different digests"),
        (format!("{url}#sha256=12"), None, "not a SHA-256 digest"),
        (format!("{url}#md5=12"), None, "only `#sha256=HEX`"),
        ("ftp://me:s3cret@host/b".into(), Some(one), "starts with https://"),
        ("s3://me:s3cret@bucket/b".into(), Some(one), "with no credentials"),
        ("s3://bucket/".into(), Some(one), "names no object"),
        ("s3://bucket/b".into(), None, "needs a digest"),
        ("http://me:s3cret@".into(), Some(one), "not valid"),
        (String::new(), None, "not valid"),
    ] {
        let error = bundle_source(&text, sha256).unwrap_err();
        assert!(error.contains(words) && !error.contains("s3cret"), "{error}");
    }
}
