//! Clients and servers on loopback.

#![cfg(test)]

mod failover;
mod fixture;
mod limits;
mod reach;
mod trust;
