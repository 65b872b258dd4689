//! Subscribers that each hold a few of many busy channels, so that no two get the same bytes.

use crate::support::{Client, Server, encode, seed};
use crate::traffic::{number, numbered, with_each_worker_count};

const ROOMS: usize = 12;
const SUBSCRIBERS: usize = 16;
const MESSAGES: u64 = 2000;

with_each_worker_count!(each_gets_its_own_share_in_order_through_full_sockets_and_replies);

fn each_gets_its_own_share_in_order_through_full_sockets_and_replies(server: &Server) {
    let mut random = fastrand::Rng::with_seed(seed(1));
    let mut subscribers: Vec<_> = (0..SUBSCRIBERS)
        .map(|index| {
            let client = if index % 2 == 0 { Client::narrow(server.address()) } else { server.client() };
            let mut client = if index % 3 == 0 { client.resp3() } else { client };
            let rooms = random.choose_multiple(0..ROOMS, 1 + index % 6);
            rooms.iter().for_each(|room| client.subscribe(&format!("room.{room}")));
            (client, rooms)
        })
        .collect();
    let mut publisher = server.client();
    for _ in 0..3 {
        let (mut requests, mut rooms_by_number) = (Vec::new(), Vec::new());
        for number in 0..MESSAGES {
            let (room, size) =
                (random.usize(..ROOMS), if random.u8(..100) == 0 { 9000 } else { random.usize(..300) });
            requests.extend(encode(["PUBLISH", &format!("room.{room}"), &numbered(number, size)]));
            rooms_by_number.push(room);
        }
        publisher.send_raw(&requests);
        subscribers.iter_mut().for_each(|(client, _)| client.send_args(["PING"]));
        (0..MESSAGES).for_each(|_| _ = publisher.read());

        for (client, rooms) in &mut subscribers {
            let expected: Vec<_> =
                (0..MESSAGES).filter(|&number| rooms.contains(&rooms_by_number[number as usize])).collect();
            let received: Vec<_> = (0..=expected.len()).filter_map(|_| number(&client.read())).collect();
            assert_eq!(received, expected);
        }
    }
}
