//! The node API goes on serving, whatever one client does.

use std::net::TcpStream;

use evenkeel_api::node_api::{Code, OFFER, Offer, OfferRequest, TokenSecret};
use evenkeel_config::Secret;

use crate::{
    caller::{Caller, token_secret},
    cluster::Cluster,
    harness::await_output,
    wait::{eventually, require},
};

fn offer_request(token_secret: TokenSecret, name: &str) -> OfferRequest {
    OfferRequest { token_secret, name: name.into(), addresses: Vec::new() }
}

pub fn large_requests_are_refused(cluster: &Cluster) {
    let first = cluster.node(1);
    let caller = Caller::stranger(cluster.node(2));
    let token = cluster.token("");
    let answer = caller.post(first, OFFER, &offer_request(token_secret(&token), &"n".repeat(2 << 20)));
    assert!([400, 413].contains(&answer.status) && answer.body.contains("large"), "{answer:?}");
    caller.post(first, OFFER, &offer_request(token_secret(&token), "n2")).parsed::<Offer>();
}

pub fn guessing_is_throttled_for_the_guesser_alone(cluster: &Cluster) {
    let first = cluster.node(1);
    let host = cluster.node(2);
    let token = cluster.token("");
    // An address of its own, so that the host can still join afterwards.
    host.sh("ip address add 10.77.0.102/24 dev eth0");
    let honest = Caller::stranger(host);
    let mut guesser = Caller::stranger(host);
    guesser.curl += " --interface 10.77.0.102";

    let guess = offer_request(TokenSecret { secret: Secret::new("guess"), ..token_secret(&token) }, "n2");
    assert_eq!(guesser.post(first, OFFER, &guess).refusal(), Code::Token);
    // One process makes all the tries, so that a slow machine does not space them out.
    let url = format!("'https://{}{OFFER}?try=[1-60]'", first.node_api());
    let options = "-H 'Content-Type: application/json' -d @body.json -w '\\n%{http_code}\\n'";
    let answers = host.sh(&format!("{} {options} {url}", guesser.curl));
    assert!(answers.lines().any(|line| line == "429"), "{answers}");
    honest.post(first, OFFER, &offer_request(token_secret(&token), "n2")).parsed::<Offer>();
    host.sh("ip address delete 10.77.0.102/24 dev eth0");
}

pub fn slow_clients_hold_nobody_up(cluster: &Cluster) {
    let first = cluster.node(1);
    let token = cluster.token("");
    let address = first.node_api();
    let connect = || (0..20).map(|_| TcpStream::connect(address).unwrap()).collect::<Vec<_>>();
    let silent = first.lab.on_switch(connect).unwrap();
    // This one gets through the handshake, and never finishes its request.
    Caller::stranger(cluster.node(3));
    let mut halting = cluster.node(3).start(&format!(
        "mkfifo request; exec 3<> request
        printf 'POST {OFFER} HTTP/1.1\\r\\nHost: n1\\r\\n' >&3
        exec openssl s_client -connect {address} -cert stranger.crt -key stranger.key <&3"
    ));
    await_output(&halting, "Verify return code");

    Caller::stranger(cluster.node(2)).post(first, OFFER, &offer_request(token_secret(&token), "n2")).parsed::<Offer>();
    first.sh("evenkeel token list");

    for connection in silent {
        connection.set_nonblocking(true).unwrap();
        eventually("a silent connection to be closed", || match connection.peek(&mut [0]) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        });
    }
    eventually("the halting client to be dropped", || require(halting.has_ended().unwrap(), "it is not"));
}
