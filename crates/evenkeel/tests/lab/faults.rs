//! Disks of a fixed size, and lost packets.

use std::{net::UdpSocket, time::Duration};

use evenkeel_lab::{Host, Loss, Spec};

use crate::{boot, eventually, sh};

#[test]
fn a_disk_of_a_fixed_size_fills_up_and_loses_only_what_was_not_synced() {
    let (_lab, host) = boot(Spec { disk_gib: Some(1), ..Spec::default() });
    let write = "head -c 1M /dev/zero >/var/lib/large";
    host.fill_disk().unwrap();
    host.power_off().unwrap();
    host.power_on().unwrap();
    assert!(host.sh(write).unwrap().stderr.contains("No space left"));
    host.free_disk().unwrap();
    sh(&host, write);

    // The kernel can write a file back at any time, but not every time.
    eventually("an unsynced file is lost", || {
        sh(
            &host,
            "rm -f /var/lib/late; echo kept >/var/lib/synced; sync /var/lib/synced /var/lib; echo x >/var/lib/late",
        );
        host.power_off().unwrap();
        host.write("/var/lib/new/file", "written while off").unwrap();
        host.power_on().unwrap();
        assert_eq!(sh(&host, "cat /var/lib/synced /var/lib/new/file"), "kept\nwritten while off");
        host.read("/var/lib/late").unwrap_or_default().is_empty()
    });
}

#[test]
fn the_machines_own_disk_is_never_filled() {
    let (_lab, host) = boot(Spec::default());
    assert!(host.fill_disk().unwrap_err().to_string().contains("is not filled"));
}

#[test]
fn packets_are_lost_in_one_direction_wholly_or_in_part() {
    const SENT: usize = 100;
    let (lab, first) = boot(Spec { hosts: 2, ..Spec::default() });
    let bind = |host: &Host| host.on_network(|| UdpSocket::bind((host.address(), 9000))).unwrap().unwrap();
    let one = bind(&first);
    let two = bind(&lab.host(2).unwrap());
    let arrivals = |from: &UdpSocket, to: &UdpSocket| {
        for _ in 0..SENT {
            from.send_to(b"x", to.local_addr().unwrap()).unwrap();
        }
        to.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        std::iter::from_fn(|| to.recv(&mut [0]).ok()).count()
    };
    let both_ways = || [arrivals(&one, &two), arrivals(&two, &one)];
    eventually("all packets arrive", || both_ways() == [SENT; 2]);
    lab.lose_packets(&[Loss { from: Some(1), to: None, percent: 100 }]).unwrap();
    assert_eq!(both_ways(), [0, SENT]);
    lab.lose_packets(&[Loss { from: Some(2), to: Some(1), percent: 50 }]).unwrap();
    eventually("about half of them arrive", || matches!(both_ways(), [SENT, 25..75]));
    lab.lose_packets(&[]).unwrap();
    eventually("all packets arrive again", || both_ways() == [SENT; 2]);
}
