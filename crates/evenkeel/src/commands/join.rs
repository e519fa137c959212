//! `evenkeel join`: checks the host and the cluster, stores the node, and waits until the agent has made it a member.

use std::{io, net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Context;
use evenkeel_agent::{node::stored, server::control::Request};
use evenkeel_api::{
    assets::Source,
    diagnosis::Diagnosis,
    node_api::{self, Application, JoinDryRun, Offer, OfferRequest, TokenSecret},
    node_state::{NodeCredentials, NodeState, cluster_view::JoinState, generations::Proposal},
    status::Status,
};
use evenkeel_config::{Cluster, Component, Config, Loaded, Origins, Problem};
use evenkeel_host::{
    facts, netlink,
    reset::{Installation, Keep},
    state,
};
use evenkeel_pki::Token;
use evenkeel_plan::{
    host::{self, checks::Finding},
    membership::{join, join_state},
    network::routing::Lookup,
    node::identity,
    rollout::{generation, refusals},
};
use evenkeel_transport::{Client, reach};
use futures::future::join_all;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use super::{
    firewall::CallbackPorts,
    setup::{self, Prepared},
};
use crate::{
    cluster::new_runtime,
    confirm::Consent,
    failure::{Failure, Outcome},
    output, session,
};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// A cluster that gives no answer at all for this long is more likely behind a firewall than busy.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// From `evenkeel token create`. With -, it is read from standard input, where other users cannot see it
    #[arg(value_name = "TOKEN|-", allow_hyphen_values = true)]
    token: String,
    /// A file or a site's directory with this host's Node document [default: the cluster's document for it, or else the defaults]
    #[arg(short, long, value_name = "NODE_FILE")]
    config: Option<PathBuf>,
    /// How long to wait. The work goes on after it
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    consent: Consent,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let token = self.token()?;
        let own = self.node_file()?;
        Ok(conclude(&join(&token, own.as_ref(), self.timeout, Some(&self.consent))?))
    }

    fn token(&self) -> Result<Token, Failure> {
        if self.token == "-" && self.config.as_deref().is_some_and(|path| path.as_os_str() == "-") {
            return Err(Failure::bad_input("the token and the Node file cannot both come from standard input"));
        }
        Token::parse(&super::token::text_of(self.token.clone())?)
            .map_err(|error| Failure::bad_input(format!("{error}; nothing was changed")).hint(error.hint()))
    }

    fn node_file(&self) -> Result<Option<Loaded>, Failure> {
        let Some(loaded) = self.config.as_deref().map(super::config::load_nodes).transpose()? else { return Ok(None) };
        if loaded.config.cluster == Cluster::default() {
            return Ok(Some(loaded));
        }
        let problem =
            Problem::new("", "the file has Cluster settings, and a joining node takes those from the cluster");
        Err(Failure::bad_config(&[problem.hint("give `join` a file with the Node document alone")]))
    }
}

/// Makes this host a member, or resumes its join. `own` has its Node document. `consent` is absent if the
/// operator has been asked already.
pub fn join(
    token: &Token,
    own: Option<&Loaded>,
    timeout: Duration,
    consent: Option<&Consent>,
) -> Result<Status, Failure> {
    session::require_root()?;
    let mut resumes = stored::node(&state::locate()?)?.is_some();
    loop {
        let lock = state::lock_commands()?;
        let node = match stored::node(&state::locate()?)? {
            Some(node) if matches!(node.cluster.join_state, JoinState::Undone { .. }) => {
                wipe()?;
                resumes = false;
                continue;
            }
            Some(node) => resume(&node, token, own, consent)?,
            None => begin(token, own, timeout)?,
        };
        drop(lock);
        let failure = match session::ask(&Request::Up(node.generations.desired.serial), timeout, true) {
            Ok(status) => return Ok(status),
            Err(failure) => failure,
        };
        if !is_undone()? {
            return Err(failure);
        }
        // An API server that is stopped gracefully removes its address from the `kubernetes` Service.
        let _ = session::ask(&Request::Stop(Component::ALL.into()), Duration::from_secs(30), false);
        let _lock = state::lock_commands()?;
        if is_undone()? {
            wipe()?;
        }
        // What failed may have been the settings or the token of an earlier command.
        if !std::mem::take(&mut resumes) {
            return Err(failure
                .details(["the join was undone: the cluster is as it was, and no use of the token was spent".into()]));
        }
    }
}

/// Nothing on the host or in the cluster changes before the node is stored.
fn begin(token: &Token, own: Option<&Loaded>, timeout: Duration) -> Result<NodeState, Failure> {
    let (id, key) = setup::new_id_and_key()?;
    let runtime = new_runtime()?;
    let mut facts = facts::addresses()?;
    let mut cluster = JoinClient {
        client: Client::to_controllers(&key, token.pins.clone(), token.controllers.clone())?,
        timeout,
        if_unreachable: join::dials_itself(&token.controllers, &facts)
            .or_else(|| join::lacks_family_of(&token.controllers, &facts)),
        diversion: routes_to(&token.controllers).find_map(|route| join::diversion(&route)),
    };
    let token_secret = token_secret(token);
    let request = offer_request(token_secret.clone())?;
    let offer: Offer = runtime.block_on(cluster.ask(node_api::OFFER, &request))?;
    let has_managed_firewall = async |node_api| {
        let Ok(client) = Client::to_controllers(&key, token.pins.clone(), vec![node_api]) else { return false };
        client.post::<Offer>(node_api::OFFER, &request).await.is_ok_and(|offer| offer.has_managed_firewall)
    };
    let findings = join::judge_offer(&offer, evenkeel_agent::unix_time());
    // The controllers that the token names may be about to leave.
    cluster.client = Client::to_controllers(&key, token.pins.clone(), join::known_addresses(&offer))?;

    let proposal = proposal(own, &offer.config, &Origins::default(), Some(Source::Cluster));
    let prepare = |address| setup::prepare_at(address, proposal.clone(), None, offer.role);
    identity::mark_floating(&mut facts, &offer.config.cluster);
    let default = identity::default_address(&facts, offer.config.cluster.network.primary_family());
    let fallback =
        routes_to(&join::known_addresses(&offer)).find_map(|route| join::address_towards(&route, default, &facts));
    let mut prepared = prepare(if default.is_none() { fallback } else { None })?;
    let Prepared { needs, generation, endpoints, .. } = &prepared;
    // The cluster's own document for this host may be from an earlier join, in another role.
    if own.is_some_and(|own| !own.config.nodes.is_empty())
        && let Some(problem) = refusals::of_joiners_role(generation, offer.role)
    {
        return Err(super::config::refusal(vec![problem], &generation.origins));
    }
    let application = |Prepared { needs, generation, endpoints, .. }: &Prepared| Application {
        token_secret: token_secret.clone(),
        id: id.clone(),
        identity: needs.identity.clone(),
        profile: join_state::profile(generation, *endpoints, &[]),
        generation: Some(offer.generation),
    };
    // A join that cannot succeed leaves the host's firewall alone.
    if !prepared.facts.firewalls.is_empty() && findings.iter().chain(&prepared.preflight()?).any(|it| it.fatal) {
        setup::pass_preflight(&prepared, findings.clone())?;
    }
    let ports: Vec<_> = endpoints.all().into_iter().map(|(_, address)| address).collect();
    let _open = CallbackPorts::open(&needs.network, &join::known_addresses(&offer), &ports, needs.network.vxlan_port());
    let (inbound, outbound) = runtime.block_on(async {
        tokio::join!(cluster.dry_run(application(&prepared), &prepared), try_ports(&offer, has_managed_firewall))
    });
    let mut inbound = inbound?;
    // The default route may lead through a NAT, behind which no other node reaches this host.
    if let Some(obstacle) = inbound.first()
        && fallback.is_some()
        && let Ok(second) = prepare(fallback)
        && second.needs.identity != prepared.needs.identity
        && runtime.block_on(cluster.dry_run(application(&second), &second))?.is_empty()
    {
        let address = second.needs.identity.address;
        output::note(format_args!(
            "Joining at {address}, by which this host reaches the cluster, and not at its default route's address: {}",
            obstacle.message
        ));
        inbound.clear();
        prepared = second;
    }
    setup::pass_preflight(&prepared, [findings, inbound, outbound].concat())?;

    let Prepared { needs, generation, .. } = &prepared;
    let credentials = NodeCredentials { id, key, cluster_id: offer.cluster_id.clone(), trust: offer.trust.clone() };
    Ok(setup::store(&prepared, |found| {
        anyhow::ensure!(found.is_none(), "{} holds a node already", needs.layout.state.display());
        stored::forget_secrets(&needs.layout)?;
        Ok(join::joiner(credentials, needs.identity.clone(), generation.clone(), &offer, token_secret))
    })?)
}

fn routes_to(controllers: &[SocketAddr]) -> impl Iterator<Item = Lookup> {
    controllers.iter().filter_map(|controller| netlink::routing::route_to(controller.ip()).ok()?)
}

/// The cluster's config, with the operator's Node document if there is one.
fn proposal(own: Option<&Loaded>, config: &Config, origins: &Origins, source: Option<Source>) -> Proposal {
    let own = own.filter(|own| !own.config.nodes.is_empty());
    let (nodes, origins) = own.map_or((&config.nodes, origins), |own| (&own.config.nodes, &own.origins));
    let config = Config { cluster: config.cluster.clone(), nodes: nodes.clone() };
    Proposal { config, origins: origins.clone(), document: None, source }
}

fn token_secret(token: &Token) -> TokenSecret {
    TokenSecret { id: token.id.clone(), secret: token.secret.clone() }
}

fn offer_request(token_secret: TokenSecret) -> anyhow::Result<OfferRequest> {
    let facts = facts::gather(&state::locate()?)?;
    let addresses = facts.interfaces.iter().flat_map(|interface| &interface.addresses).map(|own| own.addr());
    let addresses = addresses.filter(|address| !address.is_loopback()).collect();
    Ok(OfferRequest { token_secret, name: host::facts::host_name(&facts), addresses })
}

struct JoinClient {
    client: Client,
    timeout: Duration,
    /// The cause, if it is known beforehand that no retry can help.
    if_unreachable: Option<Diagnosis>,
    /// Says that a routing rule takes the way to the controllers, which may well be as it should.
    diversion: Option<String>,
}

impl JoinClient {
    /// Retries while the cluster is busy, as it is for a moment when a controller comes or goes.
    async fn ask<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T, Failure> {
        let began = Instant::now();
        let mut last_shown = String::new();
        loop {
            let error = match self.client.post(route, body).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if let (evenkeel_transport::Error::Unreachable(_), Some(cause)) = (&error, &self.if_unreachable) {
                return Err(Failure::from(cause.clone()).details(["nothing was changed".into()]));
            }
            let timeout = if error.code().is_some() { self.timeout } else { self.timeout.min(UNREACHABLE_AFTER) };
            let is_throttled = error.code() == Some(node_api::Code::Throttled);
            let diagnosis = error.diagnosis();
            if !error.is_transient() || is_throttled || began.elapsed() > timeout {
                let diversion = self.diversion.clone().filter(|_| error.code().is_none());
                return Err(Failure::from(diagnosis).details(diversion).details(["nothing was changed".into()]));
            }
            if diagnosis.message != last_shown {
                last_shown = diagnosis.message;
                output::note(format_args!("waiting: {last_shown}"));
            }
            sleep(ASK_AGAIN_AFTER).await;
        }
    }

    /// Has a controller check the application, and call back at each port that the node will open.
    async fn dry_run(&self, application: Application, prepared: &Prepared) -> Result<Vec<Finding>, Failure> {
        let echo = evenkeel_pki::random_id().context("cannot make a random value")?;
        let udp = prepared.needs.network.vxlan_port().map(|port| (prepared.needs.identity.address, port).into());
        let tcp: Vec<_> = prepared.endpoints.all().into_iter().map(|(_, address)| address).collect();
        let listening = reach::listen(&tcp, udp, &echo).await;
        if listening.is_err() {
            // Preflight can name the process that holds the port.
            setup::pass_preflight(prepared, Vec::new())?;
        }
        let _listening = listening?;
        let obstacles: Vec<Diagnosis> = self.ask(node_api::JOIN_DRY_RUN, &JoinDryRun { application, echo }).await?;
        Ok(obstacles.into_iter().map(join::obstacle).collect())
    }
}

async fn try_ports(offer: &Offer, has_managed_firewall: impl AsyncFn(SocketAddr) -> bool) -> Vec<Finding> {
    let each = offer.controllers.iter().map(async |controller| {
        let attempt = async |(what, address): (&'static str, SocketAddr)| {
            let connected = reach::connects(address).await;
            let cause = connected.as_ref().err().and_then(|error| error.downcast_ref::<io::Error>());
            let is_refused = cause.is_some_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused);
            if is_refused && join::is_etcd_port(controller, address) {
                return None;
            }
            Some((what, address, connected.map_err(|error| format!("{error:#}"))))
        };
        let attempts = join_all(join::endpoints(controller, offer.role).into_iter().map(attempt)).await;
        let mut attempts: Vec<_> = attempts.into_iter().flatten().collect();
        let is_partly_closed =
            attempts.iter().any(|(.., it)| it.is_err()) && attempts.iter().any(|(.., it)| it.is_ok());
        // Such a firewall opens the other ports to this host when it is admitted.
        if is_partly_closed && has_managed_firewall(controller.endpoints.node_api).await {
            attempts.retain(|(_, address, _)| *address == controller.endpoints.node_api);
        }
        join::judge_ports(&controller.name, &attempts)
    });
    join_all(each).await.concat()
}

/// Resumes an unfinished join, or verifies a finished one again.
fn resume(
    node: &NodeState,
    token: &Token,
    own: Option<&Loaded>,
    consent: Option<&Consent>,
) -> Result<NodeState, Failure> {
    if let Some(why) = node.cluster.why_out() {
        return Err(why.into());
    }
    if !node.pins().is_ok_and(|pins| pins.iter().any(|pin| token.pins.contains(pin))) {
        return Err(Failure::bad_input("the token is from another cluster than the one that this host is a node of")
            .hint("to move the host, run `evenkeel leave` and `evenkeel reset` first; nothing was changed"));
    }
    let proposal = proposal(own, &node.generations.desired.config, &node.generations.desired.origins, None);
    let prepared = setup::prepare(proposal, Some(node), node.role)?;
    setup::pass_preflight(&prepared, Vec::new())?;
    setup::confirm_change(node, &prepared, &Default::default(), consent)?;
    Ok(setup::store(&prepared, |found| {
        let mut node = found.context("the node's state has gone")?;
        let pod_subnets = node.pod_subnets();
        generation::accept(
            &mut node,
            prepared.generation.clone(),
            &prepared.needs.identity,
            &pod_subnets,
            Default::default(),
        );
        // It may have been off while every controller that it knew was replaced.
        node.cluster.known_addresses = token.controllers.clone();
        if let JoinState::Joining { token_secret: stored_secret } = &mut node.cluster.join_state {
            *stored_secret = token_secret(token);
        }
        Ok(node)
    })?)
}

fn is_undone() -> anyhow::Result<bool> {
    Ok(stored::node(&state::locate()?)?.is_some_and(|node| matches!(node.cluster.join_state, JoinState::Undone { .. })))
}

/// Removes what a failed join has left on the host. The binaries stay, for the next try.
pub fn wipe() -> Result<(), Failure> {
    let keep = Keep { assets: true, backups: true };
    let failures = Installation::find(keep)?.map(|node| node.remove(&mut |_| ())).unwrap_or_default();
    if failures.is_empty() {
        return Ok(());
    }
    Err(Failure::new("a failed join could not be cleared from this host")
        .details(failures.iter().map(|failure| format!("{failure:#}")))
        .hint("remove the cause, run `evenkeel reset`, and join again"))
}

pub fn conclude(status: &Status) -> ExitCode {
    status.warnings.iter().for_each(output::warn);
    let name = &status.node.name;
    let addresses = status.node.addresses_text();
    let role = status.role;
    output::note(format_args!("{name} ({addresses}) is a {role} of the cluster."));
    output::note(if status.awaits_cni {
        "Every component is healthy. The node awaits a CNI: it is Ready once that runs on it."
    } else {
        "Every component is healthy, and a pod here has had an answer from cluster DNS."
    });
    ExitCode::SUCCESS
}
