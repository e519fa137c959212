//! `evenkeel lab up`: boot the hosts, create a cluster on the first, and join others to it.

use std::{
    env, fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::ErrorKind,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use anyhow::Context;
use clap::{
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use evenkeel_api::assets::ExtraRequest;
use evenkeel_config::{Cluster, Config, IpFamily, Loaded, Network};
use evenkeel_host::files;
use evenkeel_lab::{Families, Init, Lab, Name, Share, Spec};
use evenkeel_plan::addons::helm::Remote;
use ipnet::IpNet;

use super::{invocation, join};
use crate::{
    commands::{assets::SourceFlag, config::load_file},
    failure::{Failure, Outcome},
    output,
};

const CACHE: &str = "/var/cache/evenkeel-lab";
const BUNDLE_IN_HOST: &str = "/lab/assets.bundle";
const CONFIG_IN_HOST: &str = "/root/cluster.yaml";
const SHARE_IN_HOST: &str = "/share";

#[derive(clap::Args)]
pub struct Args {
    /// How many hosts, from n1 on, are controllers
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    controllers: u8,
    /// How many hosts after those are workers
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    workers: u8,
    /// How many hosts to boot, if some are to stay outside the cluster [default: controllers and workers]
    #[arg(long, value_name = "COUNT")]
    hosts: Option<u8>,
    /// Process 1 of each host [default: systemd, if this machine has it]
    #[arg(long, value_parser = PossibleValuesParser::new(["systemd", "plain"]).map(init_named))]
    init: Option<Init>,
    /// Let the hosts reach whatever this machine can; needs slirp4netns
    #[arg(long)]
    uplink: bool,
    /// The MTU of the network between the hosts
    #[arg(long, value_name = "BYTES", default_value_t = Spec::default().mtu)]
    mtu: u16,
    /// The hosts' addresses, and the cluster's unless its config names ranges [default: the config's, or ipv4]
    #[arg(long, value_name = "FAMILY", value_parser = PossibleValuesParser::new(["ipv4", "ipv6", "dual"]).map(families_named))]
    ip_family: Option<Families>,
    /// Give each host a disk of this size, which can fill up and loses unsynced writes in a power cut
    #[arg(long, value_name = "GIB")]
    disk: Option<u16>,
    /// A directory that every host can read and write at /share
    #[arg(long, value_name = "FOLDER")]
    share: Option<PathBuf>,
    /// Only boot the hosts, and bring up no cluster
    #[arg(long, conflicts_with_all = ["controllers", "workers"])]
    bare: bool,
    /// The cluster's config or site, which n1 gets as /root/cluster.yaml
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where this machine gets the binaries for the hosts [default: the config's, or upstream]
    #[arg(long, conflicts_with = "bundle")]
    source: Option<SourceFlag>,
    /// A bundle with the binaries, which every host sees at /lab/assets.bundle
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

fn init_named(name: String) -> Init {
    if name == Init::Systemd.name() { Init::Systemd } else { Init::Plain }
}

fn families_named(name: String) -> Families {
    match name.as_str() {
        "ipv6" => Families::Ipv6,
        "dual" => Families::Dual,
        _ => Families::Ipv4,
    }
}

fn families_of(network: &Network) -> Families {
    match network.families()[..] {
        [IpFamily::V6] => Families::Ipv6,
        [_, _] => Families::Dual,
        _ => Families::Ipv4,
    }
}

/// Gives a config that names no ranges those of the hosts' families, and says whether that has changed it.
fn fit_ranges(given: &mut Loaded, hosts: Families) -> Result<bool, Failure> {
    let network = &mut given.config.cluster.network;
    let needed = families_of(network);
    if needed == hosts {
        return Ok(false);
    }
    let is_of_ranges = |path: &String| {
        ["podCIDRs", "serviceCIDRs", "nodeCIDRMaskSizes", "flannel"]
            .iter()
            .any(|key| path.starts_with(&format!("network.{key}")))
    };
    if given.origins.0.keys().any(is_of_ranges) {
        if hosts == Families::Dual {
            return Ok(false);
        }
        return Err(Failure::bad_input(
            "the config has a pod range of a family that --ip-family does not give the hosts",
        )
        .hint("leave --ip-family out, and the hosts get the config's families"));
    }
    let parse = |ranges: Vec<&str>| ranges.into_iter().map(str::parse).collect::<Result<Vec<IpNet>, _>>();
    network.pod_cidrs = parse(hosts.pod_ranges()).context("the lab has a bad pod range")?;
    network.service_cidrs = parse(hosts.service_ranges()).context("the lab has a bad Service range")?;
    network.node_cidr_mask_sizes = network.families().into_iter().map(IpFamily::default_node_prefix).collect();
    Ok(true)
}

impl Args {
    pub fn run(self, name: &Name) -> Outcome {
        let binary = env::current_exe().context("cannot find this binary")?;
        if let Some(bundle) = self.bundle.as_ref().filter(|bundle| !bundle.is_file()) {
            return Err(Failure::bad_input(format!("{} is not a file", bundle.display()))
                .hint("`evenkeel assets bundle --output FILE` makes a bundle"));
        }
        let check = |spec: Spec| spec.checked().map_err(|error| Failure::bad_input(format!("{error:#}")));
        let mut spec = check(self.spec())?;
        if spec.hosts < self.nodes() {
            return Err(Failure::bad_input(format!("--hosts {} is too few for {} nodes", spec.hosts, self.nodes()))
                .hint("leave --hosts out, or lower --controllers or --workers"));
        }
        if Lab::open(name)?.is_some() {
            return Err(Failure::bad_input(format!("the lab {name} is up already"))
                .hint(format!("remove it with `{}`, or choose another --name", invocation(name, "down"))));
        }
        if self
            .config
            .as_ref()
            .is_some_and(|path| path == "-" || path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()))
        {
            return Err(Failure::bad_input("the config is not a file or a directory, and it is read more than once"));
        }
        let mut given = self.config.as_deref().map(load_file).transpose()?.unwrap_or_default();
        if self.ip_family.is_none() {
            spec = check(Spec { families: families_of(&given.config.cluster.network), ..spec })?;
        }
        let config_file = match &self.config {
            _ if fit_ranges(&mut given, spec.families)? => {
                Some(given.config.in_full().context("cannot write the config")?.into_bytes())
            }
            Some(path) => Some(self_contained(path, &given.config)?),
            None => None,
        };
        if !given.config.cluster.assets.binaries.is_empty() && !self.uplink {
            output::warn("n1 fetches assets.programs itself, and without --uplink it reaches nothing outside the lab");
        }
        if self.bundle.is_none() && (!self.bare || self.source.is_some()) {
            spec.shares.push(Share::read_only(self.cached_bundle(&binary, &given.config)?, BUNDLE_IN_HOST));
        }

        let lab = Lab::create(name, &binary, &spec)?;
        for host in lab.hosts() {
            let addresses = Vec::from_iter(host.addresses().iter().map(ToString::to_string)).join(" and ");
            output::note(format_args!("{} is on, at {addresses}", host.name()));
        }
        if let Some(text) = &config_file {
            lab.host(1)?.write(CONFIG_IN_HOST, text)?;
            lab.host(1)?.set_mode(CONFIG_IN_HOST, 0o600)?;
            for (digest, content) in &given.content {
                let beside = Path::new(CONFIG_IN_HOST).with_file_name(digest.to_string());
                lab.host(1)?.write(&beside, content.compressed().map_err(Failure::new)?)?;
                lab.host(1)?.set_mode(&beside, 0o600)?;
            }
        }
        if !self.bare {
            let shell = invocation(name, "exec HOST");
            let down = invocation(name, "down");
            let hint = format!("the lab is still there: look around with `{shell}`, or remove it with `{down}`");
            self.form_cluster(&lab, config_file.is_some()).map_err(|failure| failure.hint(hint))?;
        }
        self.say_what_next(name);
        Ok(ExitCode::SUCCESS)
    }

    fn nodes(&self) -> u8 {
        self.controllers.saturating_add(self.workers)
    }

    fn form_cluster(&self, lab: &Lab, has_config: bool) -> Result<(), Failure> {
        let first = lab.host(1)?;
        let hosts = lab.hosts();
        let mut up = first.command("evenkeel");
        up.args(["up", "--bundle", BUNDLE_IN_HOST]);
        if has_config {
            up.args(["-c", CONFIG_IN_HOST]);
        }
        if !up.status().context("cannot run `evenkeel up` in n1")?.success() {
            return Err(Failure::new("the cluster did not come up"));
        }
        let (controllers, workers) = hosts[..self.nodes().into()].split_at(self.controllers.into());
        join::all(&first, &controllers[1..], workers)
    }

    fn spec(&self) -> Spec {
        let share = self.share.iter().map(|directory| Share::writable(directory, SHARE_IN_HOST));
        let bundle = self.bundle.iter().map(|file| Share::read_only(file, BUNDLE_IN_HOST));
        Spec {
            hosts: self.hosts.unwrap_or(self.nodes()),
            init: self.init.unwrap_or_else(Init::best_available),
            uplink: self.uplink,
            mtu: self.mtu,
            shares: share.chain(bundle).collect(),
            disk_gib: self.disk,
            families: self.ip_family.unwrap_or_default(),
        }
    }

    /// The hosts may have no access to the internet, so the machine fetches for them, once.
    fn cached_bundle(&self, binary: &Path, config: &Config) -> Result<PathBuf, Failure> {
        let source = SourceFlag::choose(self.source, config).name();
        let cluster = &config.cluster;
        let bundle = Path::new(CACHE).join(format!("{source}-{:016x}.bundle", bundle_key(cluster)));
        files::ensure_dir(CACHE.as_ref(), 0o700)?;
        if !bundle.exists() {
            let mut make = Command::new(binary);
            make.args(["assets", "bundle", "--source", &source, "--output"]).arg(&bundle).stdout(Stdio::null());
            make.args(self.config.iter().flat_map(|config| [Path::new("--config"), config]));
            if !make.status().context("cannot run `evenkeel assets bundle`")?.success() {
                return Err(Failure::new("the binaries could not be fetched, so no lab was made")
                    .hint("try another --source, or give a --bundle"));
            }
        }
        Ok(bundle)
    }

    fn say_what_next(&self, name: &Name) {
        let cluster =
            [("exec n1 -- evenkeel kubectl get nodes", "use the cluster"), ("kubeconfig", "use it from here")];
        let always = [("exec n1", "open a shell in a host"), ("down", "remove the lab")];
        output::note(format_args!("\nThe lab {name} is up. As root:"));
        let cluster = if self.bare { &[] } else { &cluster[..] };
        for (action, purpose) in cluster.iter().chain(&always) {
            output::note(format_args!("  {purpose:24}{}", invocation(name, action)));
        }
    }
}

/// It changes with all that a bundle holds, and with nothing else.
fn bundle_key(cluster: &Cluster) -> u64 {
    let charts = Vec::from_iter(cluster.addons.values().filter_map(Remote::of).map(|chart| chart.digest()));
    let wanted = format!("{:?}", (&cluster.kubernetes, &cluster.assets.binaries, ExtraRequest::all(cluster), charts));
    BuildHasherDefault::<DefaultHasher>::new().hash_one((env!("CARGO_PKG_VERSION"), wanted))
}

/// The file as it is if it names no others, so that errors give its lines. Otherwise one that has them all inside.
fn self_contained(path: &Path, config: &Config) -> anyhow::Result<Vec<u8>> {
    let names_none = |bytes: &Vec<u8>| evenkeel_config::load("", bytes, &|_| Err(ErrorKind::NotFound.into())).is_ok();
    fs::read(path).ok().filter(names_none).map_or_else(|| Ok(config.in_full()?.into()), Ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_gets_the_hosts_families_unless_its_config_names_ranges() {
        let load =
            |text: &str| evenkeel_config::load("", text.as_bytes(), &|_| Err(ErrorKind::NotFound.into())).unwrap();
        let cluster_on = |hosts, text| {
            let mut given = load(text);
            fit_ranges(&mut given, hosts).ok()?;
            Some(families_of(&load(&given.config.in_full().unwrap()).config.cluster.network))
        };
        for hosts in [Families::Ipv4, Families::Ipv6, Families::Dual] {
            assert_eq!(cluster_on(hosts, "network: {probe: false}"), Some(hosts));
        }
        let ipv4 = "network: {podCIDRs: [10.244.0.0/16]}";
        assert_eq!([cluster_on(Families::Dual, ipv4), cluster_on(Families::Ipv6, ipv4)], [Some(Families::Ipv4), None]);
    }

    #[test]
    fn another_chart_needs_another_bundle_and_other_values_do_not() {
        let key = |more: &str| {
            let text = format!("addons: {{web: {{chart: web, repository: 'https://charts.test', {more}}}}}");
            let loaded = evenkeel_config::load("", text.as_bytes(), &|_| Err(ErrorKind::NotFound.into())).unwrap();
            bundle_key(&loaded.config.cluster)
        };
        assert_ne!(key("version: 1.0.0"), key("version: 1.1.0"));
        assert_eq!(key("version: 1.0.0"), key("version: 1.0.0, values: {replicas: 2}"));
    }
}
