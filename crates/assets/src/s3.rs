//! A bucket of any service that speaks S3.
//!
//! Credentials come only from the config or the environment. A signed URL is as good as a credential for a while, so
//! none appears in an error.

use std::{
    env, fs,
    io::{self, Read, Write},
    thread,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use evenkeel_config::{S3Url, Secret, SnapshotsInS3};
use md5::{Digest, Md5};
use reqwest::{
    Certificate, ClientBuilder, Method, Proxy, StatusCode,
    blocking::{self, Response},
    header, redirect,
};
use rusty_s3::{
    Credentials, S3Action, UrlStyle,
    actions::{CreateMultipartUpload, ListObjectsV2},
};
use url::Url;

use crate::{
    error::{Cannot, Error, Result},
    http::{cause, client_builder},
    request::shown,
};

/// All of an upload that is ever in memory. S3 takes 10,000 parts.
const PART: usize = 8 << 20;
const SIGNED_FOR: Duration = Duration::from_mins(15);
/// For one part, or between two pieces of a download.
const STALL_TIMEOUT: Duration = Duration::from_mins(5);
const TRIES: u64 = 3;
const LONGEST_ANSWER: u64 = 8 << 20;
/// A bucket with Object Lock refuses an upload without a checksum. This one, unlike `x-amz-checksum-*`, every service
/// knows.
const CHECKSUM: &str = "content-md5";

pub struct Bucket {
    bucket: rusty_s3::Bucket,
    /// Without them, only a public bucket can be read.
    credentials: Option<Credentials>,
    cas: Vec<Certificate>,
    route: Route,
}

enum Route {
    FromEnvironment,
    Direct,
    Through(Url),
}

pub struct Object {
    /// What follows the prefix that was asked for.
    pub name: String,
    pub size: u64,
}

impl Bucket {
    pub fn configured(settings: &SnapshotsInS3) -> Result<Self> {
        let url: S3Url = settings.url.parse().map_err(Error::permanent)?;
        let region = settings.region.clone().unwrap_or("us-east-1".into());
        let amazon =
            || format!("https://s3.{region}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" });
        let endpoint = settings.endpoint.clone().or_else(|| amazon().parse().ok());
        let endpoint = endpoint.ok_or_else(|| Error::permanent(format!("`{}` is no region", region.escape_debug())))?;
        // A dot in the name would not match Amazon's wildcard certificate.
        let in_path = settings.path_style.unwrap_or(settings.endpoint.is_some() || url.bucket.contains('.'));
        let style = if in_path { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let bucket = rusty_s3::Bucket::new(endpoint, style, url.bucket, region)
            .map_err(|error| Error::permanent(format!("the S3 endpoint cannot be used: {error}")))?;
        let keys = settings.access_key_id.as_ref().zip(settings.secret_access_key.as_ref());
        let cas = settings.ca.as_ref().map_or(Ok(Vec::new()), |pem| {
            let found = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|found| !found.is_empty());
            found.ok_or_else(|| Error::permanent("the CA for S3 is not PEM certificates"))
        })?;
        let credentials = keys.map(|(id, secret)| match &settings.session_token {
            Some(token) => Credentials::new_with_token(id.expose(), secret.expose(), token.expose()),
            None => Credentials::new(id.expose(), secret.expose()),
        });
        Ok(Self { bucket, credentials, cas, route: settings.proxy.clone().map_or(Route::Direct, Route::Through) })
    }

    /// Configures the bucket from the variables that Amazon's own tools read.
    pub fn from_environment(url: &S3Url) -> Result<Self> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("AWS_ENDPOINT_URL_S3").or(variable("AWS_ENDPOINT_URL")).map(|text| {
            let url = Url::parse(&text).ok().filter(crate::request::is_http);
            url.ok_or_else(|| Error::permanent("AWS_ENDPOINT_URL is not valid").with_hint("write https://HOST[:PORT]"))
        });
        let ca = variable("AWS_CA_BUNDLE").map(|path| fs::read_to_string(&path).cannot("read", path.as_ref()));
        let id = variable("AWS_ACCESS_KEY_ID");
        let secret = variable("AWS_SECRET_ACCESS_KEY");
        if id.is_some() != secret.is_some() {
            return Err(Error::permanent("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set")
                .with_hint("set both, or neither for a public bucket"));
        }
        let bucket = Self::configured(&SnapshotsInS3 {
            url: url.to_string(),
            endpoint: endpoint.transpose()?,
            region: variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")),
            access_key_id: id.map(Secret::new),
            secret_access_key: secret.map(Secret::new),
            session_token: variable("AWS_SESSION_TOKEN").map(Secret::new),
            ca: ca.transpose()?,
            ..SnapshotsInS3::default()
        })?;
        Ok(Self { route: Route::FromEnvironment, ..bucket })
    }

    pub(crate) fn client_builder(&self) -> Result<ClientBuilder> {
        let base = self.bucket.base_url();
        // A signature holds for one host, so a redirect could only leak it.
        let mut builder = client_builder(base).redirect(redirect::Policy::none()).connect_timeout(STALL_TIMEOUT / 20);
        if !self.cas.is_empty() || base.scheme() == "http" {
            builder = builder.tls_certs_only(self.cas.clone());
        }
        Ok(match &self.route {
            Route::FromEnvironment => builder,
            Route::Direct => builder.no_proxy(),
            Route::Through(proxy) => builder.proxy(Proxy::all(proxy.clone()).map_err(unusable)?),
        })
    }

    pub(crate) fn download_url(&self, key: &str) -> Url {
        self.bucket.get_object(self.credentials.as_ref(), key).sign(SIGNED_FOR)
    }

    pub fn download(&self, key: &str) -> Result<impl Read + use<>> {
        self.send(Method::GET, key, &self.download_url(key), &[]).map(Body)
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        let url = self.bucket.delete_object(self.credentials.as_ref(), key).sign(SIGNED_FOR);
        self.send(Method::DELETE, key, &url, &[]).map(drop)
    }

    /// The objects whose keys begin with `prefix` and have no further slash.
    pub fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        let mut objects = Vec::new();
        let mut token = None::<String>;
        loop {
            let mut action = self.bucket.list_objects_v2(self.credentials.as_ref());
            action.with_prefix(prefix);
            action.with_delimiter("/");
            if let Some(token) = &token {
                action.with_continuation_token(token.clone());
            }
            let text = text_of(self.send(Method::GET, prefix, &action.sign(SIGNED_FOR), &[])?);
            let page = ListObjectsV2::parse_response(&text).map_err(|_| self.invalid_response())?;
            objects.extend(page.contents.into_iter().filter_map(|found| {
                Some(Object { name: found.key.strip_prefix(prefix)?.into(), size: found.size.unwrap_or(0) })
            }));
            match page.next_continuation_token {
                None => return Ok(objects),
                next if next == token => return Err(self.invalid_response()),
                next => token = next,
            }
        }
    }

    /// The object appears whole at [`Upload::finish`], or not at all.
    pub fn upload<'a>(&'a self, key: &'a str) -> Upload<'a> {
        Upload { bucket: self, key, pending: Vec::new(), id: None, tags: Vec::new() }
    }

    /// Uploads an object or a part.
    fn put<'a>(&self, key: &str, mut action: impl S3Action<'a>, body: &[u8]) -> Result<Response> {
        let checksum = BASE64_STANDARD.encode(Md5::digest(body));
        action.headers_mut().insert(CHECKSUM, checksum.clone());
        self.request(Method::PUT, key, &action.sign(SIGNED_FOR), body, Some(&checksum))
    }

    fn send(&self, method: Method, key: &str, url: &Url, body: &[u8]) -> Result<Response> {
        self.request(method, key, url, body, None)
    }

    fn request(&self, method: Method, key: &str, url: &Url, body: &[u8], checksum: Option<&str>) -> Result<Response> {
        let client =
            blocking::ClientBuilder::from(self.client_builder()?).timeout(STALL_TIMEOUT).build().map_err(unusable)?;
        let once = || {
            let mut request = client.request(method.clone(), url.clone());
            if method == Method::PUT || method == Method::POST {
                request = request.header(header::CONTENT_LENGTH, body.len()).body(body.to_vec());
            }
            if let Some(checksum) = checksum {
                request = request.header(CHECKSUM, checksum);
            }
            let response = request.send().map_err(|error| {
                Error::transient(format!("{} cannot be reached: {}", shown(self.bucket.base_url()), cause(error)))
            })?;
            match response.status() {
                status if status.is_success() => Ok(response),
                status => Err(self.refusal(key, status, &text_of(response))),
            }
        };
        for tried in 1..TRIES {
            match once() {
                Err(error) if error.is_transient() => thread::sleep(Duration::from_millis(500 * tried)),
                outcome => return outcome,
            }
        }
        once()
    }

    /// Without permission to list the bucket, a missing object is reported as `AccessDenied`.
    pub(crate) fn may_lack_object(&self, answer: &str) -> bool {
        error_code(answer)
            .is_some_and(|code| code == "NoSuchKey" || (code == "AccessDenied" && self.credentials.is_some()))
    }

    /// Only the answer's code is shown, because the rest can quote the request.
    pub(crate) fn refusal(&self, key: &str, status: StatusCode, answer: &str) -> Error {
        let code = error_code(answer).or(status.canonical_reason()).unwrap_or("an error");
        let message = format!("S3 answered {} {code} for s3://{}/{key}", status.as_u16(), self.bucket.name());
        let hint = match (status.as_u16(), code) {
            (408 | 429 | 500.., _) | (_, "RequestTimeout" | "BadDigest") => return Error::transient(message),
            (_, "ExpiredToken" | "InvalidToken" | "TokenRefreshRequired") => {
                "get a new session token, and the access key that comes with it"
            }
            (401 | 403, _) if self.credentials.is_none() => "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            (401 | 403, _) => "check the credentials, what they may do in the bucket, and this host's clock",
            (404, _) => "check the URL; the bucket must exist",
            _ => "check the endpoint and the region",
        };
        Error::permanent(message).with_hint(hint)
    }

    fn invalid_response(&self) -> Error {
        Error::permanent(format!("{} does not answer as S3 does", shown(self.bucket.base_url())))
            .with_hint("check the endpoint")
    }
}

pub(crate) fn unusable(error: reqwest::Error) -> Error {
    Error::permanent(format!("cannot set up the connection to S3: {}", cause(error)))
        .with_hint("install the system's CA certificates, or name the service's own CA")
}

fn error_code(answer: &str) -> Option<&str> {
    let code = answer.split_once("<Code>")?.1.split_once('<')?.0;
    (code.len() < 64 && code.bytes().all(|byte| byte.is_ascii_alphanumeric())).then_some(code)
}

fn text_of(response: Response) -> String {
    let mut bytes = Vec::new();
    // What was cut short fails to parse.
    let _ = response.take(LONGEST_ANSWER).read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into()
}

struct Body(Response);

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|_| io::Error::other("the download from S3 was cut off"))
    }
}

/// Its writes fail with an [`Error`] inside.
pub struct Upload<'a> {
    bucket: &'a Bucket,
    key: &'a str,
    pending: Vec<u8>,
    /// Present while the service holds parts.
    id: Option<String>,
    tags: Vec<String>,
}

impl Upload<'_> {
    pub fn finish(mut self) -> Result<()> {
        let bucket = self.bucket;
        let key = self.key;
        let credentials = self.bucket.credentials.as_ref();
        let Some(id) = self.id.clone() else {
            return bucket.put(key, bucket.bucket.put_object(credentials, key), &self.pending).map(drop);
        };
        self.send_part()?;
        let tags = self.tags.iter().map(String::as_str);
        let action = bucket.bucket.complete_multipart_upload(credentials, key, &id, tags);
        let answer = text_of(bucket.send(Method::POST, key, &action.sign(SIGNED_FOR), action.body().as_bytes())?);
        // This call can fail after it has sent its status.
        if error_code(&answer).is_some() {
            return Err(bucket.refusal(key, StatusCode::INTERNAL_SERVER_ERROR, &answer));
        }
        self.id = None;
        Ok(())
    }

    fn send_part(&mut self) -> Result<()> {
        let bucket = self.bucket;
        let key = self.key;
        let credentials = self.bucket.credentials.as_ref();
        let id = match &mut self.id {
            Some(id) => id,
            absent => {
                let url = bucket.bucket.create_multipart_upload(credentials, key).sign(SIGNED_FOR);
                let answer = text_of(bucket.send(Method::POST, key, &url, &[])?);
                let begun = CreateMultipartUpload::parse_response(&answer).map_err(|_| bucket.invalid_response())?;
                absent.insert(begun.upload_id().into())
            }
        };
        let number =
            u16::try_from(self.tags.len() + 1).map_err(|_| Error::permanent("the file is too large for S3"))?;
        let response = bucket.put(key, bucket.bucket.upload_part(credentials, key, number, id), &self.pending)?;
        let tag = response.headers().get(header::ETAG).and_then(|tag| tag.to_str().ok());
        self.tags.push(tag.ok_or_else(|| bucket.invalid_response())?.into());
        self.pending.clear();
        Ok(())
    }
}

impl Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == PART && !bytes.is_empty() {
            self.send_part().map_err(io::Error::other)?;
        }
        let taken = bytes.len().min(PART - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload<'_> {
    /// Aborts an unfinished upload, whose parts would be invisible but still billed.
    fn drop(&mut self) {
        let Some(id) = &self.id else { return };
        let action = self.bucket.bucket.abort_multipart_upload(self.bucket.credentials.as_ref(), self.key, id);
        let _ = self.bucket.send(Method::DELETE, self.key, &action.sign(SIGNED_FOR), &[]);
    }
}
