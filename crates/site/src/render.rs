//! Renders every document after its parent and its sources.

use std::collections::HashMap;

use evenkeel_config::{Problem, did_you_mean};

use crate::{
    File,
    budget::Budget,
    config,
    document::{Document, Id, Substitution},
    findings::{Fault, Findings, in_file_order},
    layering::{self, Family},
    path::Path,
    read, schemas, secrets,
    substitution::{Patterns, Substituter},
    value::{Content, Value},
};

/// What a substitution does when its source document is not there.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Refuse,
    Warn,
}

/// A rendered site, with all that is wrong with it.
pub struct Site {
    /// The documents that are concrete and not replaced, ordered by schema and name.
    pub(crate) documents: Vec<Document>,
    pub(crate) findings: Findings,
    /// Where in the config a missing source would have put its value.
    pub(crate) gaps: Vec<Path>,
    /// The most specific layer.
    pub(crate) layer: String,
}

impl Site {
    pub fn render(files: &[File], missing: Missing) -> Self {
        let mut findings = Findings::default();
        let mut budget = Budget::default();
        let mut documents = read::documents(files, &mut findings, &mut budget);
        if documents.is_empty() && findings.problems.is_empty() {
            findings.refuse(Fault::new(
                1,
                "the site is empty, or holds only comments",
                "check that these are the right files",
            ));
        }
        let layers = layering::layers(&documents, &mut findings);
        // `layers` has just checked that the policies agree, whatever their names.
        documents.dedup_by(|one, other| one.id == other.id && one.id.schema == layering::POLICY);
        let Family { parents, is_replaced } = layering::family(&mut documents, &layers, &mut findings);
        let sources = find_sources(&mut documents, &is_replaced, missing, &mut findings);

        let of_config = documents.iter().zip(&sources).filter(|(document, _)| config::is_config(&document.id));
        let rules = of_config.flat_map(|(document, sources)| document.rules.substitutions.iter().zip(sources));
        let unmet = rules.filter(|(_, source)| source.is_none()).flat_map(|(rule, _)| &rule.destinations);
        let gaps = unmet.map(|destination| destination.path.clone()).collect();

        let needs = parents
            .iter()
            .zip(&sources)
            .map(|(parent, sources)| parent.iter().chain(sources.iter().flatten()).copied().collect::<Vec<_>>());
        let needs: Vec<_> = needs.collect();
        let (order, cycles) = evenkeel_config::graph::order(&needs);
        for cycle in &cycles {
            findings.refuse(cycle_fault(cycle, &documents));
        }
        let mut is_rendered = vec![false; documents.len()];
        let mut patterns = Patterns::default();
        for index in order {
            if budget.is_spent() || documents[index].is_broken || needs[index].iter().any(|need| !is_rendered[*need]) {
                continue;
            }
            budget.begin_document();
            let own = std::mem::replace(&mut documents[index].data, Value::new(0, Content::Null));
            let needed = || needs[index].iter().map(|need| &documents[*need]);
            let is_encrypted = needed().any(|document| document.rules.is_encrypted);
            let is_incomplete = needed().any(|document| document.is_incomplete);
            documents[index].is_incomplete |= is_incomplete;
            let mut substituter = Substituter { patterns: &mut patterns, findings: &mut findings, budget: &mut budget };
            let data = render_one(own, index, parents[index], &sources[index], &documents, &mut substituter);
            let document = &mut documents[index];
            document.rules.is_encrypted |= is_encrypted;
            if let Some(data) = data {
                document.data = data;
                is_rendered[index] = true;
            }
        }

        for (document, is_rendered) in documents.iter_mut().zip(is_rendered) {
            document.is_broken = !is_rendered;
        }
        let output = documents
            .into_iter()
            .zip(is_replaced)
            .filter(|(document, is_replaced)| !is_replaced && !document.rules.is_abstract);
        let layer = layers.last().map_or("site", String::as_str).into();
        let mut site = Self { documents: output.map(|(document, _)| document).collect(), findings, gaps, layer };
        secrets::put_into_cluster(&mut site);
        schemas::check(&site.documents, &mut site.findings);
        for found in [&mut site.findings.problems, &mut site.findings.warnings] {
            *found = in_file_order(std::mem::take(found));
        }
        site
    }

    pub fn problems(&self) -> &[Problem] {
        &self.findings.problems
    }

    pub fn warnings(&self) -> &[Problem] {
        &self.findings.warnings
    }

    pub fn count(&self) -> usize {
        self.documents.len()
    }

    pub(crate) fn find(&self, schema: &str, name: &str) -> Option<&Document> {
        let found =
            self.documents.binary_search_by_key(&(schema, name), |document| (&document.id.schema, &document.id.name));
        found.ok().map(|index| &self.documents[index]).filter(|document| !document.is_broken)
    }
}

/// For each document, the source of each of its substitutions.
fn find_sources(
    documents: &mut [Document],
    is_replaced: &[bool],
    missing: Missing,
    findings: &mut Findings,
) -> Vec<Vec<Option<usize>>> {
    /// Looking for a near name takes as long as the site is large.
    const MAX_SUGGESTIONS: usize = 20;
    let current = documents.iter().enumerate().filter(|(index, _)| !is_replaced[*index]);
    let by_id: HashMap<_, _> = current.map(|(index, document)| (&document.id, index)).collect();
    let mut reported = 0;
    let mut find = |rule: &Substitution| {
        let fault = match by_id.get(&rule.source) {
            Some(index) if !documents[*index].rules.is_abstract => return Some(*index),
            Some(_) => Fault::new(
                rule.line,
                format!("the source {} is abstract", rule.source),
                "take from a concrete document",
            ),
            None => {
                reported += 1;
                let others = if reported <= MAX_SUGGESTIONS { &documents[..] } else { &[] };
                Fault::new(rule.line, format!("the source {} is missing", rule.source), hint_for(&rule.source, others))
            }
        };
        if missing == Missing::Warn {
            findings.warn(fault)
        } else {
            findings.refuse(fault)
        }
        None
    };
    let sources: Vec<Vec<_>> =
        documents.iter().map(|document| document.rules.substitutions.iter().map(&mut find).collect()).collect();
    for (document, _) in documents.iter_mut().zip(&sources).filter(|(_, sources)| sources.contains(&None)) {
        document.is_incomplete = true;
        document.is_broken |= missing == Missing::Refuse;
    }
    sources
}

fn hint_for(source: &Id, documents: &[Document]) -> String {
    if source.schema.starts_with("deckhand/") {
        return "`evenkeel certs generate` makes the cluster's secrets and those of a catalogue".into();
    }
    let names: Vec<_> = documents
        .iter()
        .filter(|document| document.id.schema == source.schema)
        .map(|document| document.id.name.as_str())
        .collect();
    did_you_mean(&source.name, &names).unwrap_or("add it, or give the directory that has it".into())
}

fn cycle_fault(cycle: &[usize], documents: &[Document]) -> Fault {
    const MAX_SHOWN: usize = 8;
    let mut names: Vec<_> = cycle.iter().take(MAX_SHOWN).map(|index| documents[*index].id.to_string()).collect();
    if cycle.len() > MAX_SHOWN {
        names.push("...".into());
    }
    names.extend(names.first().cloned());
    let line = cycle.first().map_or(0, |first| documents[*first].line);
    Fault::new(
        line,
        format!("parents and substitutions form a cycle: {}", names.join(" -> ")),
        "move the shared value to a document of its own",
    )
}

/// `None` if the document has faults, which have then been reported.
fn render_one(
    own: Value,
    index: usize,
    parent: Option<usize>,
    sources: &[Option<usize>],
    documents: &[Document],
    substituter: &mut Substituter,
) -> Option<Value> {
    let Document { id, rules, line, is_incomplete, .. } = &documents[index];
    let before = substituter.findings.problems.len();
    let record = |substituter: &mut Substituter, outcome: Result<(), Fault>| match outcome {
        Err(fault) if substituter.budget.is_exceeded() => substituter.findings.take(Err(fault)),
        Err(fault) => {
            substituter.findings.refuse_unless(*is_incomplete, fault);
            Some(())
        }
        Ok(()) => Some(()),
    };
    let mut data = match parent.map(|parent| &documents[parent].data) {
        None => own,
        Some(parent) => {
            substituter.findings.take(substituter.budget.spend_on_copy(parent, &Path::default(), *line))?;
            let mut data = parent.clone();
            for action in &rules.actions {
                let (path, own) = layering::resolve_path(action, &data, &own);
                substituter
                    .findings
                    .take(own.iter().try_for_each(|own| substituter.budget.spend_on_copy(own, &path, action.line)))?;
                record(substituter, layering::apply(&mut data, action, &path, own))?;
            }
            data
        }
    };
    for (rule, source) in rules.substitutions.iter().zip(sources).filter_map(|(rule, source)| Some((rule, (*source)?)))
    {
        let outcome = substituter.apply(rule, &documents[source].data, &mut data);
        record(substituter, outcome)?;
    }
    if rules.is_encrypted || secrets::PRIVATE.contains(&id.schema.as_str()) {
        data.mark_secret();
    }
    (substituter.findings.problems.len() == before).then_some(data)
}
