//! Copies each client's bytes to a server and back.

use std::{cell::Cell, future::poll_fn, io, mem::MaybeUninit, pin::Pin, rc::Rc, time::Duration};

use anyhow::Context;
use rustix::net::sockopt;
use tokio::{
    io::{AsyncRead, AsyncWriteExt, ReadBuf},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    task::spawn_local,
};

use crate::{clock, dial, files::ErrorLog, pool::Pool};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Room for a whole TLS record.
const BUFFER: usize = 17 << 10;

pub async fn accept(listener: TcpListener, pool: Rc<Pool>) {
    let mut error_log = ErrorLog::default();
    loop {
        match error_log.ok_or_log(listener.accept().await.context("failing to accept connections")) {
            Some((client, _)) => drop(spawn_local(serve(client, pool.clone()))),
            // Most likely out of file descriptors. Clients wait in the backlog until some are closed.
            None => tokio::time::sleep(clock::TICK).await,
        }
    }
}

async fn serve(mut client: TcpStream, pool: Rc<Pool>) {
    let Ok((address, mut upstream)) = dial::first(&pool.candidates(), CONNECT_TIMEOUT).await else {
        return reset(&client);
    };
    let Some(server) = pool.server(address) else { return reset(&client) };
    let cut = server.track_client();
    let last_used = Cell::new(pool.now());
    let copied = async {
        tune(&client, &upstream)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = upstream.split();
        let note_use = || last_used.set(pool.now());
        tokio::try_join!(copy(from_client, to_server, note_use), copy(from_server, to_client, note_use))
    };
    let ended_well = tokio::select! {
        // Bytes that are waiting count as use.
        biased;
        () = cut => false,
        copied = copied => copied.is_ok(),
        () = pool.should_move_to_local(&server, &last_used) => false,
    };
    if !ended_well {
        reset(&client);
        reset(&upstream);
    }
}

/// Holds memory only while bytes are under way. tokio's `copy` keeps a buffer for each direction, and an API server
/// alone has some seventy quiet connections to etcd.
async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, note_use: impl Fn()) -> io::Result<()> {
    loop {
        let bytes = poll_fn(|context| {
            let mut room = [MaybeUninit::uninit(); BUFFER];
            let mut read = ReadBuf::uninit(&mut room);
            Pin::new(&mut from).poll_read(context, &mut read).map_ok(|()| read.filled().to_vec())
        })
        .await?;
        note_use();
        if bytes.is_empty() {
            return to.shutdown().await;
        }
        to.write_all(&bytes).await?;
    }
}

fn tune(client: &TcpStream, upstream: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    // A quiet connection may last for ever, but not one that the server, or a firewall on the way, has forgotten.
    sockopt::set_socket_keepalive(upstream, true)?;
    sockopt::set_tcp_keepidle(upstream, KEEPALIVE)?;
    Ok(sockopt::set_tcp_keepintvl(upstream, KEEPALIVE)?)
}

/// Makes the close a reset, so that the peer does not take a broken stream for a finished one.
fn reset(stream: &TcpStream) {
    let _ = sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}
