//! Catalogue documents, in which a site asks for extra certificates, keys and passphrases.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use evenkeel_config::{Secret, Span, is_host_name};
use evenkeel_pki::{CertificateAuthority, CertificateSpec, Credential, Reissue};

use crate::{
    Site,
    document::Reader,
    findings::{Fault, Findings},
    secrets::{CA, CERTIFICATE, Kind},
    value::Value,
};

pub const CATALOGUE: &str = "evenkeel/Catalogue/v1";
const YEAR: Duration = Duration::from_hours(8760);

/// Each by its document's name, with the line that asks for it.
#[derive(Default)]
pub struct Catalogue {
    pub wanted: Vec<(Kind, String, u64)>,
    pub certificates: BTreeMap<String, Request>,
}

pub struct Request {
    pub line: u64,
    pub ca: String,
    pub spec: CertificateSpec,
}

/// All of the site's catalogues, as one.
pub fn read(site: &Site, findings: &mut Findings) -> Catalogue {
    let mut catalogue = Catalogue::default();
    for document in site.documents.iter().filter(|document| document.id.schema == CATALOGUE && !document.is_broken) {
        let data = &document.data;
        let mut reader = Reader(findings);
        reader.keys(data, "a catalogue", &["certificates", "keyPairs", "passphrases"]);
        for (key, kind) in [("keyPairs", Kind::KeyPair), ("passphrases", Kind::Passphrase)] {
            catalogue
                .wanted
                .extend(reader.list(data, key, |reader, name| Some((kind, reader.text(name, key)?, name.line))));
        }
        for (name, entry) in
            data.field("certificates").and_then(|field| reader.map(field, "`certificates`")).into_iter().flatten()
        {
            let Some(request) = request(name, entry, &mut reader) else { continue };
            catalogue.wanted.push((Kind::CertificateAuthority, request.ca.clone(), request.line));
            if let Some(other) = catalogue.certificates.insert(name.clone(), request) {
                let other = reader.0.lines.reference(other.line, entry.line);
                let message = format!("the certificate `{}` is already asked for {other}", name.escape_debug());
                reader.0.refuse(Fault::new(entry.line, message, "rename one of the two"));
            }
        }
    }
    catalogue
}

fn request(name: &str, entry: &Value, reader: &mut Reader) -> Option<Request> {
    reader.keys(entry, "a certificate", &["authority", "commonName", "names", "groups", "client", "lifetime"])?;
    let names = reader.list(entry, "names", |reader, value| {
        let name = reader.text(value, "names")?.to_lowercase();
        let is_valid = name.parse::<IpAddr>().is_ok() || is_host_name(name.strip_prefix("*.").unwrap_or(&name));
        let fault = Fault::new(
            value.line,
            format!("`{}` is no DNS name or address", name.escape_debug()),
            "write it with no scheme or port",
        );
        reader.0.take(if is_valid { Ok(name) } else { Err(fault) })
    });
    let groups = reader.list(entry, "groups", |reader, group| reader.text(group, "groups"));
    if groups.len() > 2 {
        reader.0.refuse(Fault::new(
            entry.line,
            "a certificate can have two groups at most",
            "bind the roles to one group",
        ));
    }
    let lifetime = entry.field("lifetime").and_then(|value| {
        let span = value.text().and_then(|text| text.parse().ok()).map(|Span(span)| span);
        let span = span.filter(|span| (Duration::from_mins(1)..=YEAR * 30).contains(span));
        reader.0.take(
            span.ok_or_else(|| Fault::new(value.line, "this is no lifetime", "give from 1m to 30 years, as in 8760h")),
        )
    });
    let spec = CertificateSpec {
        // Unused here: only a node looks up the signer by this field.
        ca: CertificateAuthority::Kubernetes,
        common_name: entry
            .field("commonName")
            .and_then(|field| reader.text(field, "commonName"))
            .unwrap_or(name.into()),
        organization: groups.first().cloned(),
        node_group: groups.get(1).cloned(),
        client: reader.switch(entry, "client") || names.is_empty(),
        names: names.into_iter().collect(),
        lifetime: lifetime.unwrap_or(YEAR),
    };
    let ca = reader.required(entry, "authority").and_then(|name| reader.text(name, "authority"))?;
    Some(Request { line: entry.line, ca, spec })
}

impl Catalogue {
    /// Nothing is reissued automatically, so warn of each certificate that no longer matches its entry.
    pub fn warn_of_outdated(&self, site: &Site, now: i64, findings: &mut Findings) {
        for (name, Request { line, ca, spec }) in &self.certificates {
            let text = |schema, name| site.find(schema, name).and_then(|document| document.data.text());
            let outdated = || {
                let [certificate, key] = CERTIFICATE.map(|schema| text(schema, name));
                let found = Credential { certificate: certificate?.into(), key: Secret::new(key?) };
                spec.reissue(text(CA[0], ca)?, &found, now).filter(|why| *why != Reissue::OtherKey)
            };
            if let Some(why) = outdated() {
                let message = format!("the certificate `{}` should be issued again, as {why}", name.escape_debug());
                let hint = format!("delete its {} document, and run `evenkeel certs generate`", CERTIFICATE[0]);
                findings.warn(Fault::new(*line, message, hint));
            }
        }
    }
}
