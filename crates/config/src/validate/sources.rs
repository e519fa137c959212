//! Where binaries and images come from.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use url::Url;

use super::names;
use crate::{Assets, Registry, Secret, hidden::PLACEHOLDER, report::Report};

pub fn assets(assets: &Assets, report: &mut Report) {
    if let Some(mirror) = &assets.mirror {
        base_url(mirror, "assets.mirror", report);
    }
    for (artifact, download) in &assets.binaries {
        let at = format!("assets.programs.{}", serde_json::json!(artifact).as_str().unwrap_or_default());
        if let Some(minor) = download.version.filter(|version| version.exact().is_none())
            && download.sha256.is_some()
        {
            let message = format!("a digest is of one release, and {minor} stands for several");
            report.refuse(&format!("{at}.version"), message, "write all three numbers");
        }
        let Some(url) = &download.url else { continue };
        if download.sha256.is_none() && !report.has_refused(&at) {
            report.refuse(&at, "`url` needs `sha256`", "`sha256sum FILE` prints it");
        }
        download_url(url, &at, report);
    }
    for (name, archive) in &assets.images {
        let at = format!("assets.images.{name}");
        if !names::is_dns_label(name) {
            report.refuse(&at, names::is_not(name, "a name for an archive"), "use lower-case letters, digits and `-`");
        }
        if let Some(url) = &archive.url {
            download_url(url, &at, report);
        }
    }
}

pub fn download_url(url: &Url, at: &str, report: &mut Report) {
    if url.scheme() != "file" {
        web_url(url, &format!("{at}.url"), report);
    }
}

fn web_url(url: &Url, path: &str, report: &mut Report) {
    if !matches!(url.scheme(), "http" | "https") {
        report.refuse(path, "this is not an HTTP URL", "start it with https:// or http://");
    }
}

/// A URL that paths are added to.
fn base_url(url: &Url, path: &str, report: &mut Report) {
    web_url(url, path, report);
    if url.query().is_some() || url.fragment().is_some() {
        report.refuse(path, "a mirror's URL cannot have a `?` or `#` part", "remove it");
    }
}

pub fn registries(registries: &BTreeMap<String, Registry>, report: &mut Report) {
    for (host, registry) in registries {
        let at = format!("registries.{host}");
        if !is_registry_host(host) {
            let hint = "write it as images name it, with no scheme or path, as in registry.example.com:5000 or \
                        [2001:db8::1]:5000";
            report.refuse(&at, names::is_not(host, "a registry's host"), hint);
        }
        for (index, mirror) in registry.mirrors.iter().enumerate() {
            let path = format!("{at}.mirrors.{index}");
            base_url(mirror, &path, report);
            if !mirror.username().is_empty() || mirror.password().is_some() {
                let hint = "give `username` and `password` under the mirror's own host in `registries`";
                report.refuse(&path, "a mirror's URL cannot hold credentials", hint);
            }
        }
        credentials(registry, &at, report);
        tls(registry, &at, report);
    }
}

fn is_registry_host(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, "443"));
    // Hosts are compared as text, and a URL has the address in its shortest form.
    let ipv6 = host.trim_matches(['[', ']']).parse::<Ipv6Addr>();
    let is_ipv6 = ipv6.is_ok_and(|address| format!("[{address}]") == host);
    port.parse::<u16>().is_ok_and(|number| number != 0 && number.to_string() == port)
        && (names::is_host_name(host) || host.parse::<Ipv4Addr>().is_ok() || is_ipv6)
}

/// Two keys that are useless apart. Each comes with whether it is given.
fn together(keys: [(&str, bool); 2], at: &str, report: &mut Report) {
    if let [(given, true), (missing, false)] | [(missing, false), (given, true)] = keys
        && !report.has_refused(&format!("{at}.{missing}"))
        && !report.has_refused(&format!("{at}.{missing}File"))
    {
        report.refuse(&format!("{at}.{given}"), format!("`{given}` needs `{missing}`"), "add it");
    }
}

fn credentials(registry: &Registry, at: &str, report: &mut Report) {
    let username = registry.username.as_deref();
    let password = registry.password.as_ref().map(Secret::expose);
    together([("username", username.is_some()), ("password", password.is_some())], at, report);
    if username.is_some_and(|name| name.is_empty() || name.contains(|c: char| c == ':' || c.is_control())) {
        let hint = "basic authentication needs a name with no `:` or line break";
        report.refuse(&format!("{at}.username"), "this user name cannot be sent", hint);
    }
    // Some registries take a whole JSON key as the password, so line breaks are allowed inside one.
    if password.is_some_and(|password| password.is_empty() || password.ends_with(['\n', '\r'])) {
        report.refuse(&format!("{at}.password"), "the password is empty or ends with a line break", "put it in quotes");
    }
    if registry.plain_http && password.is_some() {
        report.warn(&format!("{at}.plainHttp"), "the password will cross the network unencrypted", "prefer TLS");
    }
}

fn tls(registry: &Registry, at: &str, report: &mut Report) {
    together([("certificate", registry.certificate.is_some()), ("key", registry.key.is_some())], at, report);
    for (key, text, label) in [
        ("ca", registry.ca.as_deref(), "CERTIFICATE"),
        ("certificate", registry.certificate.as_deref(), "CERTIFICATE"),
        ("key", registry.key.as_ref().map(Secret::expose), "PRIVATE KEY"),
    ] {
        let Some(text) = text.filter(|text| *text != PLACEHOLDER) else { continue };
        let path = format!("{at}.{key}");
        if registry.plain_http {
            report.refuse(&path, format!("`{key}` has no use without TLS"), "remove it, or `plainHttp`");
        } else if !has_pem_block(text, label) {
            let hint = format!("paste the whole block after `{key}: |`, or name its file in `{key}File`");
            report.refuse(&path, format!("this is not a PEM {}", label.to_lowercase()), hint);
        } else if key != "key" && text.contains("PRIVATE KEY-----") {
            report.refuse(&path, "this holds a private key, and is not kept secret", "leave only the certificates");
        } else if text.contains("ENCRYPTED") {
            report.refuse(&path, "the key is encrypted", "`openssl pkey -in FILE` prints it without the passphrase");
        }
    }
}

fn has_pem_block(text: &str, label: &str) -> bool {
    let is_edge =
        |line: &str, edge: &str| line.starts_with(edge) && line.trim_end().ends_with(&format!("{label}-----"));
    text.lines().skip_while(|line| !is_edge(line, "-----BEGIN ")).skip(2).any(|line| is_edge(line, "-----END "))
}
