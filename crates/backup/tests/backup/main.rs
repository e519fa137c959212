//! The backup file, whole and damaged. S3 is also tested end to end, against a real server.

#![cfg(test)]

mod content;
mod damage;
mod encryption;
mod fixture;
mod fuzz;
#[path = "../../../assets/tests/assets/mutate.rs"]
mod mutate;
mod s3;
mod saving;
