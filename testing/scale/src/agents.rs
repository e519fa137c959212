//! Simulated workers. Each has its own address and key, and runs the agent's own tasks for the node API.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_agent::{
    kubernetes::node_object::NodeObject,
    node::heartbeat,
    parts::{Fault, Reconciler, Shared},
    server::listener,
};
use evenkeel_api::{
    membership::{Endpoints, Identity, MembershipView, Phase, Profile},
    node_api::{self, Application, Heartbeat, Milestone, Offer, OfferRequest, TokenSecret},
    rollout::progress::RolloutReport,
    status::Status,
};
use evenkeel_config::Sha256;
use evenkeel_pki::{NodeKey, Token, key_for_signing, random_id};
use evenkeel_plan::{components::render::credentials::worker_certificates, node::heartbeat::ClusterAnswer};
use evenkeel_transport::Client;
use futures::future::try_join_all;
use tokio::{sync::watch, time::sleep};

use crate::{
    api::{Api, CONTROLLER},
    ground::Ground,
    place::Place,
};

const NODE_API: u16 = 6442;
/// What an agent sends to this port of its own address goes to the controller, and so comes from that address.
const DETOUR: u16 = 7000;
/// A long poll that ends sooner was ended by news.
const WOKEN_WITHIN: Duration = Duration::from_secs(15);
const MOST_TRIES: usize = 100;

#[derive(Default)]
pub struct Counts {
    /// Long polls that the controller has ended early.
    pub woken: AtomicUsize,
    /// Requests that failed, and were made again.
    pub repeated: AtomicUsize,
}

pub struct Agents {
    token: Token,
    api: Api,
    /// What each shows to the controller.
    published_status: watch::Sender<listener::PublishedStatus>,
}

impl Agents {
    pub fn prepare(ground: &Ground) -> Result<Self> {
        let network = format!(
            "ip route add local {}/16 dev lo
             nft 'add table ip agents
                  add chain ip agents out {{ type nat hook output priority -100; }}
                  add rule ip agents out tcp dport {DETOUR} dnat to {CONTROLLER}:{NODE_API}'",
            Place::agent(0).address()
        );
        ground.crowd.sh(&network)?.success()?;
        let say = |command| ground.controller.sh(command)?.success();
        let token = Token::parse(say("evenkeel token create")?.trim())?;
        let status: Status = serde_json::from_str(&say("evenkeel status --local -o json")?)?;
        let node: serde_json::Value = serde_json::from_str(&say("cat /var/lib/evenkeel/node/node.json")?)?;
        let readers: Vec<Sha256> = vec![serde_json::from_value::<NodeKey>(node["key"].clone())?.digest()?];
        let published_status =
            watch::Sender::new(Some(listener::NodeSnapshot { status, document: Default::default(), readers }));
        Ok(Self { token, api: ground.api.clone(), published_status })
    }

    /// Returns once all are members. They then idle as real ones do, and add to the counts.
    pub async fn join(&self, places: impl Iterator<Item = Place>, counts: &Arc<Counts>) -> Result<()> {
        try_join_all(places.map(|place| self.join_one(place, counts.clone()))).await.map(drop)
    }

    async fn join_one(&self, place: Place, counts: Arc<Counts>) -> Result<()> {
        let key = NodeKey::generate()?;
        let id = random_id()?;
        let address = place.address();
        let identity = Identity::new(place.name(), address);
        let at = |port| SocketAddr::from((address, port));
        let endpoints = Endpoints { node_api: at(NODE_API), kubelet: at(10250), control_plane: None };
        let profile = Profile { endpoints, labels: BTreeMap::new(), taints: Vec::new(), resolvers: Vec::new() };
        let token_secret = TokenSecret { id: self.token.id.clone(), secret: self.token.secret.clone() };
        let client = Client::to_controllers(&key, self.token.pins.clone(), vec![at(DETOUR)])?;
        let controllers = Shared(watch::channel(Some(client.clone())).1);
        let mut heartbeat = heartbeat::Heartbeats::new(controllers.clone(), None);
        let mut node = NodeObject(controllers);

        let offer_request =
            OfferRequest { token_secret: token_secret.clone(), name: place.name(), addresses: vec![address] };
        let offer: Offer = client.post(node_api::OFFER, &offer_request).await?;
        let generation = Some(offer.generation);
        let certificate_specs = worker_certificates(&id, &identity, Duration::ZERO);
        let application = Application { token_secret, id, identity, profile: profile.clone(), generation };
        let membership_view =
            view_in(insist(&mut heartbeat, &heartbeat::Input::Apply(application.into()), &counts).await?)?;

        let mut listener = listener::Listener::new(self.published_status.subscribe(), Default::default());
        insist(&mut listener, &Some(listener::Input { address: at(NODE_API), key, signer: None }), &counts).await?;
        let entry = (profile.clone(), false);
        let subnets = membership_view.me.pod_subnets();
        let look = evenkeel_agent::kubernetes::node_object::Input {
            registration: Default::default(),
            entry,
            subnets,
            kubelet: None,
        };
        insist(&mut node, &look, &counts).await?;
        let public_keys = certificate_specs.into_iter().map(|(name, _)| Ok((name, key_for_signing("")?.1)));
        let public_keys = public_keys.collect::<Result<BTreeMap<_, _>>>()?;
        client.post::<BTreeMap<String, String>>(node_api::CERTIFICATES, &public_keys).await?;
        self.api.register(place, place.overlay(membership_view.me.pod_subnet)).await?;

        let epoch = Some(offer.epoch);
        let version = Some(node_api::VERSION);
        let word = Heartbeat { profile: Some(profile), epoch, version, ..Heartbeat::default() };
        let verified = Heartbeat { reached: Some(Milestone::Verified { added_member: None }), ..word.clone() };
        let membership_view =
            view_in(insist(&mut heartbeat, &heartbeat::Input::Sync(verified.into(), None), &counts).await?)?;
        ensure!(membership_view.me.phase == Phase::Member, "{} is not a member", place.name());
        let rollout_progress = Some(RolloutReport { running: generation, ..RolloutReport::default() });
        let word = heartbeat::Input::Sync(Heartbeat { address: Some(address), rollout_progress, ..word }.into(), None);
        insist(&mut heartbeat, &word, &counts).await?;
        insist(&mut node, &look, &counts).await?;

        let polled = counts.clone();
        let looked = counts;
        tokio::spawn(async move {
            loop {
                let start = Instant::now();
                if insist(&mut heartbeat, &word, &polled).await.is_ok() && start.elapsed() < WOKEN_WITHIN {
                    polled.woken.fetch_add(1, Relaxed);
                }
                sleep(heartbeat::Heartbeats::EVERY).await;
            }
        });
        tokio::spawn(async move {
            // Real nodes are not in step.
            sleep(NodeObject::EVERY.mul_f64(fastrand::f64())).await;
            loop {
                let _ = insist(&mut node, &look, &looked).await;
                sleep(NodeObject::EVERY).await;
            }
        });
        Ok(())
    }
}

/// Runs a task until it succeeds, with the agent's longest pause between tries.
async fn insist<T: Reconciler>(task: &mut T, input: &T::Input, counts: &Counts) -> Result<T::Output> {
    let mut last = None;
    for _ in 0..MOST_TRIES {
        match task.run(input, &|_| ()).await {
            Ok(output) => return Ok(output),
            Err(Fault::Permanent(diagnosis)) => bail!("{}: {}", T::DOING, diagnosis.message),
            Err(Fault::Transient(error)) => last = Some(error),
        }
        counts.repeated.fetch_add(1, Relaxed);
        sleep(T::RETRIES_WITHIN).await;
    }
    Err(last.context(T::DOING)?.context(T::DOING))
}

fn view_in((heard, _): <heartbeat::Heartbeats as Reconciler>::Output) -> Result<MembershipView> {
    match heard {
        ClusterAnswer::MembershipView(membership_view) => Ok(*membership_view),
        _ => bail!("the controller does not know a node that it has admitted"),
    }
}
