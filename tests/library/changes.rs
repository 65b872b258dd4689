//! Changing what a subscription has.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Waker};

use fanwire::{Broker, Error, Names, SubscriptionHandle};

use crate::support::Client;
use crate::{in_time, listening, local, next_payload, payloads_to_end};

#[tokio::test]
async fn unsubscribing_keeps_what_was_counted_and_ends_only_that_name() -> Result<(), Error> {
    let broker = local(&[]);
    let mut subscription = broker.subscribe("a*").await?;
    subscription.psubscribe("a*").await?;
    assert_eq!(broker.publish("a*", "both").await?, 2);
    subscription.unsubscribe("a*").await?;
    assert_eq!(broker.publish("a*", "pattern").await?, 1);
    subscription.punsubscribe("a*").await?;
    assert_eq!(broker.publish("a*", "neither").await?, 0);

    subscription.unsubscribe("never subscribed").await?;
    subscription.subscribe("a*").await?;
    assert_eq!(broker.publish("a*", "again").await?, 1);
    broker.shutdown().await?;
    assert_eq!(payloads_to_end(&mut subscription).await, ["both", "both", "pattern", "again"]);
    Ok(())
}

/// One task changes the subscription, a second reads it, and a third publishes all the while.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn edges_are_exact_under_a_flood() -> Result<(), Error> {
    for workers in ["1", "2", "8"] {
        let broker = local(&[("workers", workers)]);
        let mut subscription = broker.subscribe_many(&Names::default()).await?;
        let handle = subscription.handle();
        let reader = tokio::spawn(async move { payloads_to_end(&mut subscription).await });

        let (answered, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
        let publisher = tokio::spawn({
            let (broker, answered, stop) = (broker.clone(), Arc::clone(&answered), Arc::clone(&stop));
            async move {
                let mut counts = Vec::new();
                while !stop.load(SeqCst) {
                    counts.push(broker.publish("c", counts.len().to_string()).await.unwrap());
                    answered.fetch_add(1, SeqCst);
                    tokio::task::yield_now().await;
                }
                counts
            }
        });
        // The numbers of some publishes that began and ended during this call.
        let publishes_within = async || {
            let first = answered.load(SeqCst) + 1;
            while answered.load(SeqCst) <= first {
                assert!(!publisher.is_finished());
                tokio::task::yield_now().await;
            }
            first as usize..answered.load(SeqCst) as usize
        };
        let mut spans = Vec::new();
        for round in 0..16 {
            let names = if round % 2 == 0 { Names::channels(["c"]) } else { Names::patterns(["c*"]) };
            handle.subscribe(&names).await?;
            spans.push((publishes_within().await, 1));
            handle.unsubscribe(&names).await?;
            spans.push((publishes_within().await, 0));
        }
        stop.store(true, SeqCst);
        let counts = publisher.await.unwrap();
        broker.shutdown().await?;

        for (span, expected) in spans {
            assert!(counts[span].iter().all(|&count| count == expected), "with {workers} workers");
        }
        let counted =
            (0..counts.len()).filter(|&number| counts[number] == 1).map(|number| number.to_string());
        assert!(reader.await.unwrap().into_iter().eq(counted), "with {workers} workers");
    }
    Ok(())
}

#[tokio::test]
async fn many_names_come_and_go_in_one_call() -> Result<(), Error> {
    let broker = local(&[]);
    let rooms =
        |numbers: std::ops::Range<u32>| Names::channels(numbers.map(|number| format!("room.{number}")));
    let mut subscription = broker.subscribe_many(&rooms(0..20_000).and(Names::patterns(["*.7"]))).await?;
    let counts =
        async || broker.publish_batch(&["room.0", "room.7", "room.19999"].map(|room| (room, room))).await;
    assert_eq!(counts().await?, [1, 2, 1]);

    subscription.handle().unsubscribe(&rooms(1..20_000)).await?;
    assert_eq!(counts().await?, [1, 1, 0]);
    for room in ["room.0", "room.7", "room.7", "room.19999", "room.0", "room.7"] {
        assert_eq!(next_payload(&mut subscription).await, room);
    }
    Ok(())
}

#[tokio::test]
async fn a_call_that_is_refused_adds_no_name() -> Result<(), Error> {
    let broker =
        local(&[("max-name-length", "20"), ("maxmemory-clients", "1mb"), ("max-subscriptions", "1")]);
    let subscription = broker.subscribe("kept").await?;
    let handle = subscription.handle();
    let refusals = [
        (Names::channels(["__fanwire__:lost"]), "reserved"),
        (Names::patterns(["a name that is far too long"]), "max-name-length"),
        (Names::channels((0..20_000).map(|number| number.to_string())), "maxmemory-clients"),
    ];
    for (names, cause) in refusals {
        let error = handle.subscribe(&Names::channels(["a"]).and(names)).await.unwrap_err();
        assert!(matches!(&error, Error::Refused(text) if text.contains(cause)), "{error}");
        assert!(!error.is_retryable());
        assert_eq!(broker.subscriber_count("a").await, 0);
    }
    tokio::spawn(async move { handle.subscribe(&Names::channels(["kept", "a", "a", "b"])).await })
        .await
        .unwrap()?;
    assert_eq!(broker.publish_batch(&[("kept", ""), ("a", ""), ("b", "")]).await?, [1, 1, 1]);
    Ok(())
}

#[tokio::test]
async fn a_change_that_was_given_up_does_not_overtake_a_later_one() -> Result<(), Error> {
    let broker = local(&[("workers", "2")]);
    let mut subscription = broker.subscribe("other").await?;
    for _ in 0..100 {
        let _ = std::pin::pin!(subscription.subscribe("c")).poll(&mut Context::from_waker(Waker::noop()));
        subscription.unsubscribe("c").await?;
        subscription.subscribe("other").await?;
        assert_eq!(broker.subscriber_count("c").await, 0);
    }
    Ok(())
}

#[tokio::test]
async fn a_handle_keeps_neither_its_subscription_nor_its_broker_alive() -> Result<(), Error> {
    let broker = local(&[]);
    let (dropped, mut kept) = (broker.subscribe("c").await?.handle(), broker.subscribe("d").await?);
    assert_eq!(broker.subscriber_count("c").await, 0);
    assert_eq!(dropped.subscribe(&Names::channels(["c"])).await, Err(Error::Closed("left".to_owned())));

    let handle = kept.handle();
    drop(broker);
    assert_eq!(kept.recv().await, None);
    assert_eq!(handle.unsubscribe(&Names::channels(["d"])).await, Err(Error::Stopped));
    Ok(())
}

#[tokio::test]
async fn a_drop_shows_in_the_next_count_however_many_names_it_had() -> Result<(), Error> {
    let broker = local(&[("workers", "2")]);
    for names in [1, 2000].repeat(3) {
        let names = Names::channels((0..names).map(|number| number.to_string()));
        let subscriptions = [broker.subscribe_many(&names).await?, broker.subscribe_many(&names).await?];
        assert_eq!(broker.subscriber_count("0").await, 2);
        drop(subscriptions);
        assert_eq!(broker.publish("0", "x").await?, 0);
    }
    Ok(())
}

fn numbered_channels(numbers: std::ops::Range<usize>) -> Names {
    Names::channels(numbers.map(|number| format!("{number:030}")))
}

/// Subscribes until the next few names would not fit under `maxmemory-clients 1mb`, and returns their count.
async fn fill_to_the_cap(broker: &Broker, handle: &SubscriptionHandle) -> Result<usize, Error> {
    let (mut admin, mut count) = (Client::tcp(broker.local_addr().unwrap()), 0);
    while admin.info("mem_clients_normal") < 950_000 {
        handle.subscribe(&numbered_channels(count..count + 50)).await?;
        count += 50;
    }
    Ok(count)
}

#[tokio::test]
async fn a_call_that_fits_only_once_others_have_freed_memory_is_worth_another_try() -> Result<(), Error> {
    let broker = listening(&[("maxmemory-clients", "1mb")]);
    let holder = broker.subscribe("c").await?;
    let names = numbered_channels(0..fill_to_the_cap(&broker, &holder.handle()).await? / 2);
    assert!(broker.subscribe_many(&names).await.unwrap_err().is_retryable());
    drop(holder);
    assert_eq!(broker.subscriber_count("c").await, 0);
    broker.subscribe_many(&names).await.map(drop)
}

#[tokio::test]
async fn leaving_many_names_near_the_cap_gets_nobody_closed() -> Result<(), Error> {
    let broker = listening(&[("maxmemory-clients", "1mb")]);
    let mut subscription = broker.subscribe("kept").await?;
    let count = fill_to_the_cap(&broker, &subscription.handle()).await?;
    subscription.handle().unsubscribe(&numbered_channels(0..count)).await?;
    assert_eq!(broker.publish("kept", "x").await?, 1);
    assert_eq!(next_payload(&mut subscription).await, "x");
    Ok(())
}

#[tokio::test]
async fn calls_that_are_no_longer_polled_hold_up_no_other() -> Result<(), Error> {
    let broker = local(&[]);
    let subscription = broker.subscribe("c").await?;
    let (handle, names) = (subscription.handle(), numbered_channels(0..2000));
    let mut parked = [(); 4].map(|()| Box::pin(handle.subscribe(&names)));
    parked.iter_mut().for_each(|call| _ = call.as_mut().poll(&mut Context::from_waker(Waker::noop())));
    in_time(handle.unsubscribe(&Names::channels(["c"]))).await?;
    assert_eq!(broker.subscriber_count("c").await, 0);
    Ok(())
}
