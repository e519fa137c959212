//! How long `site render` takes, and how that grows with the site.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Result, ensure};

use crate::{
    Setup,
    report::{Limit, Row, median},
};

const SIZES: [usize; 2] = [1000, 10_000];
const CONTROL: &str = "
schema: deckhand/LayeringPolicy/v1
metadata: {schema: metadata/Control/v1, name: policy}
data: {layerOrder: [global, region, site]}
---
schema: deckhand/DataSchema/v1
metadata: {schema: metadata/Control/v1, name: bench/Service/v1}
data:
  type: object
  required: [url, limits]
  properties: {url: {type: string, pattern: '^https://'}, limits: {additionalProperties: {type: integer}}}
";
/// Four documents: three layers, and a secret that the last takes by a pattern.
const FAMILY: &str = "
schema: bench/Service/v1
metadata:
  schema: metadata/Document/v1
  name: base-NUMBER
  labels: {kind: service, name: service-NUMBER}
  storagePolicy: cleartext
  layeringDefinition: {layer: global, abstract: true}
data:
  url: https://admin:PASSWORD@service-NUMBER.example.com
  limits: {cpu: 2, memory: 4096, pods: 110, files: 65536}
  ports: [{name: http, port: 80}, {name: https, port: 443}]
  debug: true
---
schema: bench/Service/v1
metadata:
  schema: metadata/Document/v1
  name: region-NUMBER
  labels: {kind: service, name: service-NUMBER}
  storagePolicy: cleartext
  layeringDefinition:
    layer: region
    parentSelector: {kind: service, name: service-NUMBER}
    actions: [{method: merge, path: .}, {method: delete, path: .debug}]
data: {limits: {memory: 8192}, region: north}
---
schema: bench/Service/v1
metadata:
  schema: metadata/Document/v1
  name: site-NUMBER
  storagePolicy: cleartext
  layeringDefinition:
    layer: site
    parentSelector: {kind: service, name: service-NUMBER}
    actions: [{method: replace, path: .ports}]
  substitutions:
  - src: {schema: deckhand/Passphrase/v1, name: password-NUMBER, path: .}
    dest: [{path: .url, pattern: PASSWORD}, {path: .auth.password}]
data: {ports: [{name: https, port: 8443}]}
---
schema: deckhand/Passphrase/v1
metadata: {schema: metadata/Document/v1, name: password-NUMBER, storagePolicy: encrypted, \
    layeringDefinition: {layer: site}}
data: password-NUMBER
";

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let render = |site: &Path| {
        let mut command = Command::new(&setup.binary);
        command.args(["site", "render", "--show-secrets", "-o", "json"]).arg(site);
        command
    };
    let sites = SIZES.map(|size| setup.kit.join(format!("site-{size}")));
    let measure = || {
        for (site, size) in sites.iter().zip(SIZES) {
            fs::create_dir(site)?;
            fs::write(site.join("control.yaml"), CONTROL)?;
            for number in 0..size / 4 {
                fs::write(site.join(format!("{number}.yaml")), FAMILY.replace("NUMBER", &number.to_string()))?;
            }
            let rendered = render(site).stderr(Stdio::inherit()).output()?;
            ensure!(rendered.status.success(), "the site does not render");
            let filled = String::from_utf8(rendered.stdout)?.matches("https://admin:password-").count();
            ensure!(filled == size / 4, "{filled} of {} documents have their secret", size / 4);
        }
        let mut seconds = [Vec::new(), Vec::new()];
        for _ in 0..setup.runs_or(5) {
            for (site, seconds) in sites.iter().zip(&mut seconds) {
                let start = Instant::now();
                ensure!(render(site).stdout(Stdio::null()).status()?.success(), "the site does not render");
                seconds.push(start.elapsed().as_secs_f64());
            }
        }
        Ok(seconds.map(|seconds| median(&seconds)))
    };
    let measured = measure();
    for site in sites.iter() {
        let _ = fs::remove_dir_all(site);
    }
    let [small, large] = measured?;
    Ok(vec![
        Row::goal("rendering 1,000 documents", small, " s", Limit::Under(1.0)),
        Row::median("rendering 10,000", &[large], " s"),
        Row::goal("10,000 against 1,000", large / small, "", Limit::AtMost(12.0)),
    ])
}
