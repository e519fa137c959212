//! A file as a response that can be resumed.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use evenkeel_api::{diagnosis::Diagnosis, node_api::Code};
use tokio::task::spawn_blocking;

use crate::Refuse;

const CHUNK: u64 = 256 << 10;

/// Streams the file, from where the request's `Range: bytes=START-` says. Any other range gets all of it.
pub async fn send_file(path: &Path, request: &HeaderMap) -> Result<Response, Refuse> {
    let owned_path = path.to_owned();
    let open = move || File::open(owned_path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let (size, file) = spawn_blocking(open).await.map_err(anyhow::Error::from)?.map_err(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { Code::NotFound } else { Code::Unavailable };
        Refuse::new(code, Diagnosis::new(format!("the controller cannot read {}: {error}", path.display())))
    })?;
    let resumed = start_of(request).filter(|start| *start < size);
    let start = resumed.unwrap_or(0);
    let chunks = futures::stream::try_unfold((file, start), move |(file, at)| async move {
        let read = move || -> io::Result<_> {
            let length = CHUNK.min(size - at);
            let mut chunk = vec![0; length as usize];
            file.read_exact_at(&mut chunk, at)?;
            Ok((length > 0).then_some((chunk, (file, at + length))))
        };
        spawn_blocking(read).await?
    });
    let content = ([(header::CONTENT_LENGTH, size - start)], Body::from_stream(chunks));
    Ok(match resumed {
        None => content.into_response(),
        Some(start) => {
            let range = [(header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", size - 1))];
            (StatusCode::PARTIAL_CONTENT, range, content).into_response()
        }
    })
}

fn start_of(request: &HeaderMap) -> Option<u64> {
    request.get(header::RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
}
