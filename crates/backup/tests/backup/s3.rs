//! What Amazon's S3 demands or refuses, and the server of the end-to-end tests does not.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, channel},
    },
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

/// The keys in a bucket, and those that it refuses to delete.
struct Objects {
    all: BTreeSet<String>,
    locked: BTreeSet<String>,
}

/// A bucket with a backup of each of four days, of which it has locked this one.
fn bucket_with_locked(index: usize) -> (BackupStore, [Name; 4], Arc<Mutex<Objects>>, Receiver<String>) {
    let names = [1, 2, 3, 4].map(|day| Name::new(day * 86_400, "n1", "aaaaaaaa", "bbbbbbbb"));
    let all = names.iter().map(Name::to_string).collect();
    let objects = Arc::new(Mutex::new(Objects { all, locked: [names[index].to_string()].into() }));
    let shared = objects.clone();
    let (settings, heads) = serve(move |request| {
        let mut objects = shared.lock().unwrap();
        let key = request.split([' ', '?']).nth(1).unwrap().trim_start_matches("/locked/");
        if request.starts_with("GET") {
            let entry = |key: &String| format!("<Contents><Key>{key}</Key><Size>1</Size></Contents>");
            let entries = Vec::from_iter(objects.all.iter().map(entry)).concat();
            let page = format!("<IsTruncated>false</IsTruncated>{entries}");
            return (200, format!("<ListBucketResult {XMLNS}>{page}</ListBucketResult>"));
        }
        if request.starts_with("PUT") {
            objects.all.insert(key.into());
        } else if objects.locked.contains(key) {
            return refusal(403, "AccessDenied");
        } else {
            objects.all.remove(key);
        }
        (200, String::new())
    });
    (BackupStore::configured(&settings).unwrap(), names, objects, heads)
}

#[test]
fn a_locked_backup_does_not_keep_the_later_ones_from_being_pruned() {
    let (store, [first, _, _, newest], _objects, _heads) = bucket_with_locked(0);
    let error = store.prune(&newest, 1).unwrap_err();
    assert_eq!(error.to_string(), format!("S3 answered 403 AccessDenied for s3://locked/{first}"));
    assert_eq!(store.names().unwrap(), [first, newest]);
}

#[test]
fn an_unchecked_upload_that_is_locked_never_counts_and_goes_once_it_can() {
    let (store, [first, second, suspect, newest], objects, _heads) = bucket_with_locked(2);
    store.discard(&first).unwrap();
    store.discard(&suspect).unwrap();
    assert_eq!(store.unchecked().unwrap(), std::slice::from_ref(&suspect));

    // If it counted, it would take the place of `second`.
    let error = store.prune(&newest, 2).unwrap_err();
    assert!(error.to_string().ends_with(&suspect.to_string()), "{error}");
    let good = [second, newest.clone()];
    assert_eq!(store.names().unwrap(), good);

    objects.lock().unwrap().locked.clear();
    store.prune(&newest, 2).unwrap();
    let left = objects.lock().unwrap().all.clone();
    assert_eq!(left, BTreeSet::from(good.map(|name| name.to_string())));
}
