//! Gives our containerd's socket its usual name too.
//!
//! That name is a hard link. A symbolic link would lead nowhere in a pod that mounts its directory, and a bind mount would
//! keep a later containerd from replacing it.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_api::layout::CONTAINERD_SOCKET;
use evenkeel_plan::host::containerd::{SocketStep, USUAL_SOCKET, UsualSocket};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

use crate::{binaries, files};

const SIGNS_OF_ANOTHER: [&str; 3] =
    ["/etc/systemd/system/multi-user.target.wants/containerd.service", "/snap/bin/docker", "/run/docker.pid"];

/// The host has Docker, or a containerd that systemd starts.
pub fn is_reserved() -> bool {
    binaries::find("dockerd").is_some() || SIGNS_OF_ANOTHER.iter().any(|path| Path::new(path).exists())
}

pub struct Sockets {
    own: PathBuf,
    usual: PathBuf,
}

impl Sockets {
    pub fn of_host() -> Self {
        Self { own: CONTAINERD_SOCKET.into(), usual: USUAL_SOCKET.into() }
    }

    /// A third name of the socket, which proves that the usual one is ours after containerd has deleted its own.
    fn proof(&self) -> PathBuf {
        self.own.with_extension("linked")
    }

    pub fn observe(&self) -> UsualSocket {
        let Ok(found) = fs::symlink_metadata(&self.usual) else { return UsualSocket::Absent };
        let is_same = |path: &Path| {
            fs::symlink_metadata(path).is_ok_and(|other| (other.dev(), other.ino()) == (found.dev(), found.ino()))
        };
        if is_same(&self.own) {
            UsualSocket::Ours
        } else if is_same(&self.proof()) {
            UsualSocket::Outdated
        } else if found.file_type().is_socket() && connect(&self.usual) == Err(Errno::CONNREFUSED) {
            UsualSocket::Abandoned
        } else {
            UsualSocket::Foreign
        }
    }

    pub fn take_step(&self, step: SocketStep) -> Result<()> {
        if matches!(step, SocketStep::Replace | SocketStep::Remove) {
            files::remove_file(&self.usual)?;
        }
        if matches!(step, SocketStep::Replace | SocketStep::Link) {
            if let Some(directory) = self.usual.parent().filter(|directory| !directory.is_dir()) {
                files::ensure_dir(directory, 0o711)?;
            }
            files::remove_file(&self.proof())?;
            // Unlike a rename, this fails if another containerd has come meanwhile.
            (fs::hard_link(&self.own, self.proof()).and_then(|()| fs::hard_link(self.proof(), &self.usual)))
                .with_context(|| format!("cannot link {} to {}", self.usual.display(), self.own.display()))?;
        }
        Ok(())
    }

    pub fn remove_if_ours(&self) -> Result<()> {
        match self.observe() {
            UsualSocket::Ours | UsualSocket::Outdated => self.take_step(SocketStep::Remove),
            _ => Ok(()),
        }
    }
}

/// It does not wait for a server that is frozen.
fn connect(path: &Path) -> Result<(), Errno> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(socket, &SocketAddrUnix::new(path)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    /// As containerd does.
    fn listen(path: &Path) -> UnixListener {
        files::remove_file(path).unwrap();
        UnixListener::bind(path).unwrap()
    }

    #[test]
    fn our_link_is_known_after_a_restart_and_a_later_socket_is_never_removed() {
        let directory = tempfile::tempdir().unwrap();
        let sockets = Sockets { own: directory.path().join("own.sock"), usual: directory.path().join("c/usual.sock") };
        let _first = listen(&sockets.own);
        assert_eq!(sockets.observe(), UsualSocket::Absent);
        sockets.take_step(SocketStep::Link).unwrap();
        assert_eq!((sockets.observe(), connect(&sockets.usual)), (UsualSocket::Ours, Ok(())));

        let _second = listen(&sockets.own);
        assert_eq!(sockets.observe(), UsualSocket::Outdated);
        sockets.remove_if_ours().unwrap();
        assert_eq!(sockets.observe(), UsualSocket::Absent);

        sockets.take_step(SocketStep::Link).unwrap();
        let _theirs = listen(&sockets.usual);
        assert!(sockets.take_step(SocketStep::Link).is_err());
        sockets.remove_if_ours().unwrap();
        assert_eq!(sockets.observe(), UsualSocket::Foreign);
    }
}
