//! Makes the secrets that a site lacks, as documents.

use std::collections::BTreeMap;

use evenkeel_config::{OwnCa, Problem, Secret};
use evenkeel_pki::{SymmetricKey, key_for_signing, new_ca, own_signer, random_id};

use crate::{
    Site,
    catalogue::{self, Request},
    config::CLUSTER,
    document::{Id, ORDINARY},
    findings::{Fault, Findings, in_file_order},
    print,
    secrets::{self, CA, CERTIFICATE, KEY_PAIR, Kind, PASSPHRASE, PRIVATE, Pair},
    value::Value,
};

pub struct Generated {
    /// The new documents, each after a `---`.
    pub yaml: Secret,
    /// The schema and name of each.
    pub names: Vec<String>,
    pub warnings: Vec<Problem>,
}

struct Generator<'a> {
    site: &'a Site,
    now: i64,
    made: BTreeMap<Id, String>,
}

/// Why a secret cannot be made, and what to do.
type GenerateError = (String, &'static str);

fn failed(error: evenkeel_pki::Error) -> GenerateError {
    (error.to_string(), "check this machine's clock and the catalogue")
}

impl Site {
    /// Existing secrets are kept, wherever in the site they are.
    pub fn generate(&self, now: i64) -> Result<Generated, Vec<Problem>> {
        let mut findings = Findings { lines: self.findings.lines.clone(), ..Findings::default() };
        findings.problems.extend_from_slice(self.problems());
        secrets::check_pairs(self, &mut findings);
        if !findings.problems.is_empty() {
            return Err(in_file_order(findings.problems));
        }
        let catalogue = catalogue::read(self, &mut findings);
        catalogue.warn_of_outdated(self, now, &mut findings);

        let cluster = self.documents.iter().find(|document| document.id.schema == CLUSTER);
        let (own, standard): (Vec<_>, Vec<_>) = secrets::standard()
            .into_iter()
            .partition(|secret| secret.value(self).is_none() && cluster.is_some_and(|item| secret.is_in(&item.data)));
        let line = cluster.map_or(1, |cluster| cluster.line);
        let mut generator = Generator { site: self, now, made: BTreeMap::new() };
        let mut record = |line, outcome: Result<(), GenerateError>| {
            findings.take(outcome.map_err(|(message, hint)| Fault::new(line, message, hint)));
        };
        for (kind, name, line) in standard.into_iter().map(|item| (item.kind, item.name, line)).chain(catalogue.wanted)
        {
            let is_elsewhere = own.iter().any(|item| item.name == name) && generator.text(CA[0], &name).is_none();
            let outcome = match kind {
                Kind::CertificateAuthority if is_elsewhere => Err((
                    format!("the Cluster document has its own CA in place of `{name}`"),
                    "move its certificate and key into documents of that name",
                )),
                Kind::CertificateAuthority => generator.ca(&name),
                Kind::KeyPair => generator.key_pair(&name),
                Kind::Passphrase => generator.passphrase(&name),
            };
            record(line, outcome);
        }
        for (name, request) in &catalogue.certificates {
            record(request.line, generator.certificate(name, request));
        }
        if !findings.problems.is_empty() {
            return Err(in_file_order(findings.problems));
        }
        Ok(Generated {
            yaml: Secret::new(
                generator.made.iter().map(|(id, text)| self.secret_document(id, text)).collect::<String>(),
            ),
            names: generator.made.keys().map(Id::to_string).collect(),
            warnings: in_file_order(findings.warnings),
        })
    }

    fn secret_document(&self, id: &Id, data: &str) -> String {
        let text = |text: &str| Value::of_text(0, text);
        let metadata = [
            ("schema", text(ORDINARY)),
            ("name", text(&id.name)),
            ("storagePolicy", text(if PRIVATE.contains(&id.schema.as_str()) { "encrypted" } else { "cleartext" })),
            ("layeringDefinition", Value::of_entries(0, [("layer", text(&self.layer))])),
        ];
        print::yaml(&id.schema, &Value::of_entries(0, metadata), &text(data), None)
    }
}

impl Generator<'_> {
    fn text(&self, schema: &str, name: &str) -> Option<String> {
        let found = self.site.find(schema, name).map(|document| document.data.text().unwrap_or_default().into());
        found.or_else(|| self.made.get(&Id::new(schema, name)).cloned())
    }

    fn add_missing(&mut self, schemas: Pair, name: &str, halves: [&str; 2]) {
        for (schema, half) in schemas.into_iter().zip(halves) {
            if self.text(schema, name).is_none() {
                self.made.insert(Id::new(schema, name), half.into());
            }
        }
    }

    /// The existing key, or an empty string if a new one is needed. `None` if both halves exist.
    fn key_to_keep(&self, schemas: Pair, name: &str) -> Result<Option<String>, GenerateError> {
        let [public, private] = schemas.map(|schema| Id::new(schema, name));
        match schemas.map(|schema| self.text(schema, name)) {
            [Some(_), Some(_)] => Ok(None),
            [Some(_), None] => {
                Err((format!("{public} has no key"), "restore it, or delete this half to get a new pair"))
            }
            [None, Some(key)] if key_for_signing(&key).is_ok_and(|(kept, _)| kept.expose().trim() != key.trim()) => {
                Err((format!("{private} cannot be used"), "give it as unencrypted PKCS #8, or delete it"))
            }
            [None, key] => Ok(Some(key.unwrap_or_default())),
        }
    }

    fn ca(&mut self, name: &str) -> Result<(), GenerateError> {
        match CA.map(|schema| self.text(schema, name).is_some()) {
            [true, _] => Ok(()),
            [false, true] => Err((
                format!("the CA `{}` has a key and no certificate", name.escape_debug()),
                "restore the certificate, as nothing would trust a new one",
            )),
            [false, false] => {
                let made = random_id().and_then(|id| new_ca(name, &id, self.now)).map_err(failed)?;
                self.add_missing(CA, name, [&made.certificate, made.key.expose()]);
                Ok(())
            }
        }
    }

    fn key_pair(&mut self, name: &str) -> Result<(), GenerateError> {
        let Some(key) = self.key_to_keep(KEY_PAIR, name)? else { return Ok(()) };
        let (key, public) = key_for_signing(&key).map_err(failed)?;
        self.add_missing(KEY_PAIR, name, [&public, key.expose()]);
        Ok(())
    }

    fn passphrase(&mut self, name: &str) -> Result<(), GenerateError> {
        if self.text(PASSPHRASE, name).is_none() {
            self.made.insert(Id::new(PASSPHRASE, name), SymmetricKey::generate().map_err(failed)?.key.expose().into());
        }
        Ok(())
    }

    fn certificate(&mut self, name: &str, Request { ca, spec, .. }: &Request) -> Result<(), GenerateError> {
        let Some(key) = self.key_to_keep(CERTIFICATE, name)? else { return Ok(()) };
        let [certificate, its_key] = CA.map(|schema| self.text(schema, ca));
        let signer = own_signer(&OwnCa { certificate, key: its_key.map(Secret::new) })
            .map_err(|why| (format!("the CA `{}` {why}", ca.escape_debug()), why.hint()))?;
        let made = spec.issue(&signer, Some(&key), self.now).map_err(failed)?;
        self.add_missing(CERTIFICATE, name, [&made.certificate, made.key.expose()]);
        Ok(())
    }
}
