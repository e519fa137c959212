//! The shell that brings evenkeel to a host: the head of a built file, and the command of `site deploy`.
//!
//! All of it is POSIX. No text of the site is in a command: it travels as JSON on the binary's input.

use evenkeel_api::layout::SYSTEM_PATH;

use super::{Payload, bootstrap::HostInstructions};

/// /tmp and /var/tmp are often mounted noexec, which the state's own file system cannot be.
const SCRATCH: &str = "/var/lib/evenkeel-site.XXXXXX";
/// The line with which the command of `site deploy` asks for the binary. The host's architecture follows it.
pub const SEND_BINARY: &str = "evenkeel: send the program to";

/// Where a built file gets evenkeel.
#[derive(Clone, Copy)]
pub enum Binary<'a> {
    /// From its own end.
    Attached(Payload),
    At(&'a url::Url, Payload),
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The text of a built file. The bundle, of `bundle_size` bytes, follows it, and then an attached binary.
pub fn head(instructions: &HostInstructions, binary: Binary, bundle_size: u64) -> Result<String, serde_json::Error> {
    // JSON is one line, so nothing in it can end the here-document.
    let instructions = serde_json::to_string(instructions)?;
    let with_length = |length: u64| {
        let (Binary::Attached(Payload { sha256, .. }) | Binary::At(_, Payload { sha256, .. })) = binary;
        let fetch = match binary {
            Binary::Attached(_) => format!(r#"tail -c +{} "$0" >"$work/evenkeel""#, length + bundle_size + 1),
            Binary::At(url, _) => format!(
                r#"url={}
if command -v curl >/dev/null; then curl -fsSLg --retry 20 --retry-connrefused -o "$work/evenkeel" "$url"; else wget -q -O "$work/evenkeel" "$url"; fi"#,
                quoted(url.as_str())
            ),
        };
        format!(
            r#"#!/bin/sh
# Makes this host a node of its site's cluster. Run it as root: sh FILE [--found] [--timeout TIME]
# It holds this node's secrets. `evenkeel site build` wrote it, and it does not work once edited.
set -eu
umask 077
PATH={SYSTEM_PATH}
refuse() {{ echo "error: $1; nothing was changed" >&2; exit 2; }}
[ "$(id -u)" = 0 ] || refuse 'this file needs root: run it with sudo'
[ -f "$0" ] || refuse 'this file reads itself, so it cannot come through a pipe: save it first'
work=$(mktemp -d {SCRATCH})
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
{fetch}
[ "$(sha256sum <"$work/evenkeel")" = '{sha256}  -' ] || refuse 'evenkeel has arrived damaged: copy this file again, as a binary one'
chmod 700 "$work/evenkeel"
"$work/evenkeel" --version >/dev/null || refuse 'this evenkeel does not run here: build the file with --program'
exec "$work/evenkeel" site enter --scratch "$work" --file "$0" --bundle-at {length} "$@" <<'END'
{instructions}
END
"#
        )
    };
    // The text holds its own length.
    let mut text = String::new();
    loop {
        let next = with_length(text.len() as u64);
        if next.len() == text.len() {
            return Ok(next);
        }
        text = next;
    }
}

/// cloud-init's user data, up to the built file in Base64, with which its last line ends.
pub const USER_DATA: &str = "#cloud-config
runcmd:
- [sh, -c, 'sh /root/evenkeel-node.sh && rm /root/evenkeel-node.sh']
write_files:
- path: /root/evenkeel-node.sh
  permissions: '0700'
  encoding: b64
  content: ";

/// Runs this very evenkeel on a host, as root: the host's own if that is the same, or else one from the input.
///
/// The user's login shell reads it, which can be csh or fish. So it is one line, with nothing special in its quotes.
pub fn over_ssh(Payload { sha256, size }: Payload) -> String {
    let as_root = r#"if [ "$(id -u)" = 0 ]; then exec sh -c "$1"; else exec sudo -n sh -c "$1"; fi"#;
    let steps = [
        format!("set -eu; umask 077; PATH={SYSTEM_PATH}; export PATH"),
        format!(r#"fits() {{ [ "$(sha256sum <"$1")" = "{sha256}  -" ]; }}"#),
        r#"if own=$(command -v evenkeel) && fits "$own"; then exec "$own" site serve; fi"#.into(),
        format!(r#"work=$(mktemp -d {SCRATCH}); trap "rm -rf $work" EXIT; trap "exit 1" HUP INT PIPE TERM"#),
        format!(r#"echo; echo "{SEND_BINARY} $(uname -m)"; head -c {size} >"$work/evenkeel""#),
        r#"fits "$work/evenkeel"; chmod 700 "$work/evenkeel"; "$work/evenkeel" --version >/dev/null"#.into(),
        r#"exec "$work/evenkeel" site serve --scratch "$work""#.into(),
    ];
    format!("sh -c '{as_root}' sh '{}'", steps.join("; "))
}
