//! `evenkeel network`.

use evenkeel_agent::diagnostics::policy_objects;
use evenkeel_api::membership::Role;
use evenkeel_plan::network::policy::explain::{Explanation, Party, Target};

use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    listing::Listing,
    output,
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Say whether NetworkPolicies allow a connection, and which of them decide
    Explain(Explain),
}

#[derive(clap::Args)]
pub struct Explain {
    /// The client: a pod as [NAMESPACE/]NAME, or an address
    from: Party,
    /// The server: a pod, a Service as service/[NAMESPACE/]NAME, or an address. The port is a number or a name, and
    /// may end in /udp or /sctp
    #[arg(value_name = "TO:PORT")]
    to: Target,
    /// The namespace of a name that has none
    #[arg(short, long, value_name = "NAME", default_value = "default")]
    namespace: String,
    #[command(flatten)]
    listing: Listing,
}

impl Action {
    pub fn run(self) -> Outcome {
        let Self::Explain(Explain { from, to, namespace, listing }) = self;
        let Cluster { layout, node, runtime, .. } = Cluster::as_member()?;
        if node.role == Role::Worker {
            return Err(Failure::new("this node is a worker, and cannot read the cluster's Services and pods")
                .hint("run the command on a controller"));
        }
        let objects = runtime.block_on(policy_objects::read(&layout))?;
        let network = &node.generations.desired.config.cluster.network;
        let explanation = objects.explain(&from, &to, &namespace, network);
        let explanation = explanation.map_err(|refusal| Failure::from(refusal).into_bad_input())?;
        explanation.warnings.iter().for_each(output::warn);
        listing.print_one(&explanation, Explanation::text)
    }
}
