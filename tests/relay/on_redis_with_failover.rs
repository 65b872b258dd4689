//! Redis behind Sentinel, and Redis Cluster.

use crate::backbone::{Monitored, list_url, redis_cluster, url};
use crate::node::{self, assert_error, assert_relays};
use crate::scenarios::{self, Order, Witnesses};
use crate::support::peers::stable_port;

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn three_nodes_behind_sentinel_see_every_message_in_one_order() {
    let redis = Monitored::start();
    scenarios::three_nodes([(); 3].map(|()| redis.url()), Order::OneForAll);
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn follows_sentinel_when_the_master_dies() {
    let mut redis = Monitored::start();
    let nodes = [(); 2].map(|()| node::start(&redis.url(), &[]));
    let mut witnesses = Witnesses::join(&nodes[0]);
    redis.master.kill();
    witnesses.expect_gap();
    node::wait_for_link(&nodes[1], "down");
    witnesses.expect_recovery(&nodes[0], &nodes[1]);
    assert_eq!(node::link_field(&nodes[0], "upstream_address"), redis.replica.addr().to_string());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn follows_sentinel_when_the_old_master_lives_on() {
    let redis = Monitored::start();
    let node = node::start(&redis.url(), &[]);
    let mut witnesses = Witnesses::join(&node);
    redis.sentinel_client().check("SENTINEL FAILOVER main", "OK");
    witnesses.expect_gap();
    node.wait_for_log(&format!("Sentinel made {} the master", redis.replica.addr()));
    witnesses.expect_recovery(&node, &node);
    assert_eq!(node::link_field(&node, "upstream_address"), redis.replica.addr().to_string());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn one_sentinel_is_enough_to_connect_and_none_to_go_on() {
    let mut redis = Monitored::start();
    let node = node::start(&redis.url().replace('@', &format!("@127.0.0.1:{},", stable_port())), &[]);
    redis.sentinel.kill();
    assert_relays(&node);
    assert_eq!(node.client().info("upstream_reconnects"), 0);
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn mistakes_in_a_sentinel_url_are_explained() {
    let redis = Monitored::start();
    let sentinel = redis.sentinel.addr();
    scenarios::is_shut_out(&redis.url().replace("/main", "/other"), &[], "knows no master");
    scenarios::is_shut_out(&format!("redis://:for-sentinel@{sentinel}"), &[], "use redis+sentinel://");
    scenarios::is_shut_out(&format!("redis+sentinel://:secret@{sentinel}/main"), &[], "NOAUTH");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn three_nodes_on_a_cluster_see_every_message_in_its_publisher_s_order() {
    let servers = redis_cluster();
    scenarios::three_nodes(
        [0, 1, 2].map(|first| list_url("redis", &servers, first)),
        Order::ForEachPublisher,
    );
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn moves_to_another_server_of_a_cluster() {
    let mut servers = redis_cluster();
    scenarios::moves_to_another_server(
        &list_url("redis", &servers, 0),
        &url("redis", &servers[2]),
        &mut servers,
    );
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_cluster_takes_batches_but_no_shard_commands() {
    let servers = redis_cluster();
    let node = node::start(&list_url("redis", &servers, 0), &[]);
    let mut client = node.client();
    assert_error(&client.call("SSUBSCRIBE s"), "not available through a Redis Cluster");
    assert_error(&client.call("SPUBLISH s x"), "not available through a Redis Cluster");
    assert_relays(&node);
    scenarios::batches_are_atomic(&url("redis", &servers[1]));
}
