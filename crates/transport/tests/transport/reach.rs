//! The checks before a join.

use std::net::SocketAddr;

use evenkeel_transport::reach;

use crate::fixture::closed_port;

#[tokio::test]
async fn only_the_right_echo_counts_and_the_ports_are_freed() {
    // A loopback address of this process's own, so that the port is free.
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let address = SocketAddr::from(([127, high | 128, middle, low], 16442));
    for echo in ["first", "again"] {
        let _listening = reach::listen(&[address], Some(address), echo).await.unwrap();
        reach::connects(address).await.unwrap();
        reach::expect_echo(address, echo).await.unwrap();
        reach::expect_udp_echo(address, echo).await.unwrap();
        assert!(reach::expect_echo(address, "other").await.unwrap_err().to_string().contains("something other"));
        let taken = reach::listen(&[address], None, echo).await.err().unwrap();
        assert_eq!(taken.to_string(), format!("cannot listen on TCP {address}"));
    }
    assert!(reach::expect_udp_echo(address, "again").await.is_err());
    let (_held, closed) = closed_port();
    assert!(reach::connects(closed).await.is_err());
}
