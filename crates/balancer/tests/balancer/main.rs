//! The balancer between real sockets on loopback.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod fixture;
mod server;

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::Shutdown,
    thread,
};

use evenkeel_api::balancer::{Backends, FORMAT, Pool};
use evenkeel_balancer::{Balancer, Ports};

use crate::{
    fixture::{Client, ClosedPort, Fixture, Keys, await_checks, dial, eventually},
    server::Mood,
};

#[test]
fn it_is_healthy_with_no_file_and_turns_clients_away() {
    let fixture = Fixture::bare();
    let mut stream = dial(fixture.ports.health).unwrap();
    let mut answer = String::new();
    stream.write_all(b"GET /healthz HTTP/1.1\r\nhost: balancer\r\nconnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    assert_ne!(fixture.connect().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_taken_port_is_named() {
    let port = Fixture::bare().ports.api;
    let error = Balancer::listen(Ports { api: 0, etcd: Some(port), events: None, health: 0 }).err().unwrap();
    assert_eq!(error.to_string(), format!("cannot listen on 127.0.0.1:{port}"));
}

#[test]
fn each_port_has_its_own_servers_and_its_own_check_on_a_kept_connection() {
    let (fixture, api, etcd) = Fixture::with_two();
    fixture.write(fixture.pool(&[api.address], None), Some(fixture.pool(&[etcd.address], None)));
    let _clients = (fixture.reach('a'), Client::reach(fixture.ports.etcd.unwrap(), 'b'));
    await_checks(&api, 5);
    assert!(api.state().checks.iter().all(|line| line == "GET /readyz HTTP/1.1"));
    assert!(api.state().handshakes < 4);
    eventually("etcd was read", || etcd.state().checks.iter().filter(|check| *check == "gRPC").count() >= 8);
    assert!(etcd.state().handshakes < 6);
}

#[test]
fn clients_are_moved_from_an_etcd_member_in_any_trouble() {
    for mood in [Mood::Unready, Mood::Frozen, Mood::Silent] {
        let fixture = Fixture::bare();
        let keys = Keys::new();
        let a = keys.server('a');
        let b = keys.server('b');
        let port = fixture.ports.etcd.unwrap();
        fixture.install(&keys);
        fixture.write(fixture.pool(&[], None), Some(fixture.pool(&[a.address, b.address], Some(a.address))));
        await_checks(&a, 1);
        let mut watch = Client::reach(port, 'a');
        a.turn(mood);
        watch.assert_gets_cut();
        Client::reach(port, 'b');
    }
}

#[test]
fn quiet_etcd_clients_return_to_the_local_member_while_busy_ones_and_those_of_the_api_stay() {
    let fixture = Fixture::bare();
    let keys = Keys::new();
    let home = keys.server('a');
    let away = keys.server('b');
    let port = fixture.ports.etcd.unwrap();
    let list = |pool: Pool| fixture.write(pool.clone(), Some(pool));
    fixture.install(&keys);
    list(fixture.pool(&[away.address], None));
    let mut api = fixture.reach('b');
    let mut quiet = Client::reach(port, 'b');
    let mut busy = Client::reach(port, 'b');
    list(fixture.pool(&[home.address, away.address], Some(home.address)));
    thread::scope(|scope| {
        let cut = scope.spawn(|| quiet.assert_gets_cut());
        while !cut.is_finished() {
            busy.assert_works();
        }
    });
    busy.assert_works();
    Client::reach(port, 'a');
    busy.assert_gets_cut();
    api.assert_works();
}

#[test]
fn the_events_have_a_pool_of_their_own_and_a_member_that_leaves_a_list_loses_its_clients() {
    let (fixture, a, b) = Fixture::with_two();
    let list = |etcd, events| {
        let [etcd, events] = [etcd, events].map(|server| Some(fixture.pool(&[server], None)));
        fixture.write_all(&Backends { format: FORMAT, api: fixture.pool(&[], None), etcd, events });
    };
    let etcd = fixture.ports.etcd.unwrap();
    let events = fixture.ports.events.unwrap();
    list(a.address, b.address);
    let mut moved = Client::reach(etcd, 'a');
    let mut kept = Client::reach(events, 'b');
    list(b.address, b.address);
    moved.assert_gets_cut();
    Client::reach(etcd, 'b');
    kept.assert_works();
}

#[test]
fn a_large_stream_and_the_answer_after_a_half_close_arrive_whole() {
    let (fixture, ..) = Fixture::with_two();
    let stream = fixture.reach('a').stream;
    let sent: Vec<u8> = (0..=250).cycle().take(4 << 20).collect();
    let mut received = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
        (&stream).read_to_end(&mut received).unwrap();
    });
    assert!(received == [&sent[..], b"bye"].concat());
}

#[test]
fn new_clients_are_spread_while_the_local_server_is_not_ready_and_then_return() {
    let fixture = Fixture::bare();
    let keys = Keys::new();
    let servers = ['a', 'b', 'c'].map(|name| keys.server(name));
    servers[0].turn(Mood::Unready);
    fixture.install(&keys);
    fixture.list(&servers.each_ref().map(|server| server.address), Some(servers[0].address));
    let reached = || (0..6).filter_map(|_| Some(fixture.connect().ok()?.server)).collect::<BTreeSet<_>>();
    eventually("the two others shared the clients", || reached() == ['b', 'c'].into());
    servers[0].turn(Mood::Ready);
    eventually("the local server got them all", || reached() == ['a'].into());
}

#[test]
fn a_server_that_has_just_come_up_is_reached_at_the_first_try() {
    let fixture = Fixture::bare();
    let keys = Keys::new();
    let late = ClosedPort::new();
    let never = ClosedPort::new();
    let witness = keys.server('w');
    fixture.install(&keys);
    let api = fixture.pool(&[never.address(), late.address()], Some(never.address()));
    fixture.write(api, Some(fixture.pool(&[witness.address], None)));
    await_checks(&witness, 2);
    let late = keys.server_at('a', late);
    let mut client = fixture.connect().unwrap();
    await_checks(&late, 2);
    client.assert_works();
}

#[test]
fn with_no_server_ready_clients_are_served_and_kept() {
    let (fixture, a, b) = Fixture::with_two();
    b.turn(Mood::Unready);
    await_checks(&b, 2);
    a.turn(Mood::Unready);
    let mut old = fixture.reach('a');
    // Longer than an API server's grace.
    await_checks(&a, 24);
    old.assert_works();
    fixture.connect().unwrap().assert_works();
}

#[test]
fn a_server_that_leaves_the_list_keeps_its_clients_until_it_dies() {
    let (fixture, a, b) = Fixture::with_two();
    let mut old = fixture.reach('a');
    fixture.list(&[b.address], None);
    eventually("new clients went elsewhere", || (0..4).all(|_| fixture.connect().unwrap().server == 'b'));
    await_checks(&a, 8);
    old.assert_works();
    a.turn(Mood::Silent);
    old.assert_gets_cut();
}

#[test]
fn the_last_good_list_outlasts_a_bad_file() {
    let (fixture, a, b) = Fixture::with_two();
    let mut old = fixture.reach('a');
    let file = fixture.path("backends");
    let spoilers: [&dyn Fn(); 6] = [
        &|| fixture.list(&[], None),
        &|| fixture.list(&[([127, 0, 0, 1], fixture.ports.api).into()], None),
        &|| fs::write(&file, "").unwrap(),
        &|| fs::write(&file, r#"{"format": 1, "api": {"serv"#).unwrap(),
        &|| fs::write(&file, r#"{"format": 2}"#).unwrap(),
        &|| fs::remove_file(&file).unwrap(),
    ];
    for spoil in spoilers {
        spoil();
        await_checks(&a, 2);
        fixture.connect().unwrap().assert_works();
        old.assert_works();
    }
    fixture.list(&[b.address], None);
    fixture.reach('b');
}

#[test]
fn clients_of_a_silent_host_are_cut_and_new_ones_never_wait_for_it() {
    let (fixture, a, _b) = Fixture::with_two();
    let mut watch = fixture.reach('a');
    a.turn(Mood::Silent);
    assert_eq!(fixture.connect().unwrap().server, 'b');
    watch.assert_gets_cut();
}

#[test]
fn a_silent_host_is_given_up_in_the_end_even_without_keys_or_another_server() {
    let fixture = Fixture::bare();
    let a = Keys::new().server('a');
    fixture.list(&[a.address], None);
    let mut watch = fixture.reach('a');
    a.turn(Mood::Silent);
    watch.assert_gets_cut();
}

#[test]
fn clients_are_moved_from_a_server_that_stays_frozen_or_unready() {
    for mood in [Mood::Frozen, Mood::Unready] {
        let (fixture, a, _b) = Fixture::with_two();
        let mut watch = fixture.reach('a');
        a.turn(mood);
        watch.assert_gets_cut();
        fixture.reach('b');
    }
}

#[test]
fn the_only_server_keeps_its_clients_while_it_is_frozen() {
    let (fixture, a, _b) = Fixture::with_two();
    fixture.list(&[a.address], None);
    let mut watch = fixture.reach('a');
    a.turn(Mood::Frozen);
    await_checks(&a, 4);
    watch.assert_works();
}

#[test]
fn keys_that_come_late_or_are_replaced_are_taken_up() {
    let fixture = Fixture::bare();
    let old_keys = Keys::new();
    let new_keys = Keys::new();
    let old = old_keys.server('a');
    let new = new_keys.server('b');
    fixture.list(&[old.address, new.address], Some(old.address));
    let _client = fixture.reach('a');
    fixture.install(&old_keys);
    await_checks(&old, 1);
    // Halfway through a renewal the key does not fit the certificate.
    fs::write(fixture.path("key"), &new_keys.files[2].1).unwrap();
    await_checks(&old, 3);
    assert!(new.state().checks.is_empty());
    fixture.install(&new_keys);
    await_checks(&new, 1);
    fixture.reach('b');
}
