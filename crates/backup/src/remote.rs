//! Backups to and from S3. One that is sent counts only once it has been read back.

use std::{
    io::{self, Seek, Write},
    path::{Path, PathBuf},
};

use evenkeel_assets::s3::Bucket;
use evenkeel_config::{Recipient, S3Url};

use crate::{
    encryption::{self, Keys},
    error::{Cannot, Error, Result},
    format::Digesting,
    read::{open_regular, peek, private_directory, verify},
};

pub fn is_s3(location: &str) -> bool {
    location.starts_with(S3Url::SCHEME)
}

/// Downloads a backup into a directory that is the caller's to remove, with the environment's credentials.
pub fn fetch(url: &str, into: &Path) -> Result<PathBuf> {
    let hint = "write s3://BUCKET/KEY; `evenkeel etcd snapshot list s3://BUCKET/FOLDER` shows what is there";
    let url: S3Url = url.parse().map_err(|why| Error::bad_input(why, hint))?;
    if url.is_directory() {
        return Err(Error::bad_input(format!("{url} names no object"), hint));
    }
    let mut body = Bucket::from_environment(&url)?.download(&url.key)?;
    private_directory(into)?;
    let path = into.join(Path::new(&url.key).file_name().unwrap_or_default());
    let mut file = tempfile::NamedTempFile::new_in(into).cannot("write in", into.display())?;
    io::copy(&mut body, &mut file).cannot("download", &url)?;
    file.persist(&path).map_err(io::Error::from).cannot("write", path.display())?;
    Ok(path)
}

/// Sends a backup that is not encrypted yet, and gives the object's size.
pub fn upload(bucket: &Bucket, url: &S3Url, recipients: &[Recipient], mut plain: impl io::Read) -> Result<u64> {
    let keys =
        send(bucket, url, |out| encryption::encrypt(out, recipients, |out| io::copy(&mut plain, out).map(drop)))?;
    read_back(bucket, url, |body| verify(body, &url.to_string(), &keys))
}

/// Sends a saved backup. One that is encrypted already goes as it is, because no key here opens it.
pub fn upload_file(bucket: &Bucket, url: &S3Url, recipients: &[Recipient], path: &Path) -> Result<u64> {
    let mut file = open_regular(path)?;
    let shown = path.display().to_string();
    let (start, whole) = peek(&file, encryption::MAGIC.len()).cannot("read", &shown)?;
    if start != encryption::MAGIC {
        verify(whole, &shown, &Keys::default())?;
        file.rewind().cannot("read", &shown)?;
        return upload(bucket, url, recipients, file);
    }
    let mut sent = Digesting::new(whole);
    send(bucket, url, |out| io::copy(&mut sent, out))?;
    read_back(bucket, url, |body| {
        io::copy(body, &mut io::sink()).cannot("download", url)?;
        if body.digest() == sent.digest() { Ok(()) } else { Err(Error::failed(format!("{url} differs from {shown}"))) }
    })
}

fn send<T>(bucket: &Bucket, url: &S3Url, fill: impl FnOnce(&mut dyn Write) -> io::Result<T>) -> Result<T> {
    // An object cannot be checked before it has replaced the one of its name.
    if url.is_directory() || bucket.list(&url.key)?.iter().any(|object| object.name.is_empty()) {
        return Err(Error::bad_input(format!("{url} exists, or is a directory"), "name a new object"));
    }
    let mut upload = bucket.upload(&url.key);
    let filled = fill(&mut upload).cannot("write", url)?;
    upload.finish()?;
    Ok(filled)
}

type Body = Digesting<Box<dyn io::Read>>;

fn read_back(bucket: &Bucket, url: &S3Url, check: impl FnOnce(&mut Body) -> Result<()>) -> Result<u64> {
    let checked = bucket.download(&url.key).map_err(Error::from).and_then(|body| {
        let mut body: Body = Digesting::new(Box::new(body));
        check(&mut body).map(|()| body.size)
    });
    checked.map_err(|error| match bucket.delete(&url.key) {
        Ok(()) => error.on_reading_back(),
        Err(why) => Error::failed(format!("{url} failed its check ({error}), and cannot be removed: {why}")),
    })
}
