//! What Amazon's S3 demands or refuses, and the server of the end-to-end tests does not.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::mpsc::{Receiver, channel},
    thread,
};

use evenkeel_assets::s3::Bucket;
use evenkeel_backup::BackupStore;
use evenkeel_config::{Secret, SnapshotsInS3};
use evenkeel_plan::recovery::backups::Name;

const XMLNS: &str = "xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"";

/// Answers each request line with a status and a body. Gives the settings for it, and the head of each request.
fn serve(answer: impl Fn(&str) -> (u16, String) + Send + 'static) -> (SnapshotsInS3, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = SnapshotsInS3 {
        url: "s3://locked".into(),
        endpoint: Some(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap()),
        access_key_id: Some(Secret::new("id")),
        secret_access_key: Some(Secret::new("key")),
        session_token: Some(Secret::new("the/token")),
        ..SnapshotsInS3::default()
    };
    let (heads, received) = channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let mut reader = BufReader::new(&stream);
            let lines = reader.by_ref().lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            io::copy(&mut reader.take(length.unwrap_or(0)), &mut io::sink()).unwrap();
            let (status, body) = answer(&head[0]);
            heads.send(head.join("\n")).unwrap();
            let headers = format!("ETag: \"tag\"\r\nContent-Length: {}\r\nConnection: close", body.len());
            write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\n\r\n{body}").unwrap();
        }
    });
    (settings, received)
}

fn refusal(status: u16, code: &str) -> (u16, String) {
    (status, format!("<Error><Code>{code}</Code><Token-0>the/token</Token-0></Error>"))
}

#[test]
fn every_object_and_part_has_a_signed_checksum_and_every_request_the_token() {
    let (settings, heads) = serve(|_| {
        let begun = "<Bucket>locked</Bucket><Key>a</Key><UploadId>1</UploadId>";
        (200, format!("<InitiateMultipartUploadResult {XMLNS}>{begun}</InitiateMultipartUploadResult>"))
    });
    let bucket = Bucket::configured(&settings).unwrap();
    for content in [b"a backup".to_vec(), vec![0; (8 << 20) + 3]] {
        let mut upload = bucket.upload("a");
        upload.write_all(&content).unwrap();
        upload.finish().unwrap();
    }
    let mut checksums = Vec::new();
    for head in heads.try_iter() {
        assert!(head.contains("X-Amz-Security-Token=the%2Ftoken"), "{head}");
        if head.starts_with("PUT") {
            assert!(head.contains("X-Amz-SignedHeaders=content-md5%3Bhost"), "{head}");
            checksums.extend(head.lines().filter_map(|line| line.strip_prefix("content-md5: ")).map(String::from));
        }
    }
    // From `openssl md5 -binary | base64`.
    assert_eq!(checksums, ["VnVW1bVbvDBGY0dUMO4VWw==", "lplbWNTL9qqpBBtPAMf2rg==", "aT6a+E09/MceZA4AW9xeLg=="]);
}

#[test]
fn an_expired_token_is_named_and_not_shown() {
    let (settings, _heads) = serve(|_| refusal(400, "ExpiredToken"));
    let error = BackupStore::configured(&settings).unwrap().list().unwrap_err();
    assert!(error.hint().unwrap().contains("new session token"), "{error:?}");
    assert!(error.to_string().contains("ExpiredToken") && !error.to_string().contains("token"), "{error}");
}

#[test]
fn a_locked_backup_does_not_keep_the_later_ones_from_being_pruned() {
    let names = [1, 2, 3].map(|day| Name::new(day * 86_400, "n1", "aaaaaaaa", "bbbbbbbb"));
    let entry = |name: &Name| {
        let rest = "<ETag>tag</ETag><Size>1</Size><LastModified>2027-01-01T00:00:00Z</LastModified>";
        format!("<Contents><Key>{name}</Key>{rest}</Contents>")
    };
    let entries = names.each_ref().map(entry).concat();
    let listing = format!("<ListBucketResult {XMLNS}><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>");
    let locked = names[0].to_string();
    let (settings, heads) = serve(move |request| match request {
        _ if request.starts_with("GET") => (200, listing.clone()),
        _ if request.contains(&locked) => refusal(403, "AccessDenied"),
        _ => (200, String::new()),
    });
    let error = BackupStore::configured(&settings).unwrap().prune(&names[2], 1).unwrap_err();
    assert_eq!(error.to_string(), format!("S3 answered 403 AccessDenied for s3://locked/{}", names[0]));
    let deletions: Vec<_> = heads.try_iter().filter(|head| head.starts_with("DELETE")).collect();
    assert!(matches!(&deletions[..], [_, second] if second.contains(&names[1].to_string())), "{deletions:#?}");
}
